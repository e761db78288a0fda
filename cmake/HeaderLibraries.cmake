# Provides the headers of a library as nybble_<name>. Nothing is linked.
# In order: the copy cached in .deps/, an installed package, conda-forge's package, the upstream archive.
function(nybble_header_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "VERSION;OLDEST;FOLDER;PACKAGE;TARGET;CONDA;URL;SHA256;INCLUDE" "")
  set(cache "${PROJECT_SOURCE_DIR}/.deps/${name}-${arg_VERSION}")
  set(headers "${cache}")
  if(NOT EXISTS "${cache}")
    find_package(${arg_PACKAGE} ${arg_OLDEST} CONFIG QUIET)
    if(${arg_PACKAGE}_FOUND)
      get_target_property(headers ${arg_TARGET} INTERFACE_INCLUDE_DIRECTORIES)
    else()
      find_program(NYBBLE_CONDA NAMES micromamba mamba conda)
      set(prefix "${PROJECT_BINARY_DIR}/${name}-prefix")
      if(NYBBLE_CONDA)
        message(STATUS "Fetching ${name} ${arg_VERSION} with ${NYBBLE_CONDA}")
        execute_process(COMMAND "${NYBBLE_CONDA}" create --yes --quiet --no-deps --override-channels --channel conda-forge
                                --prefix "${prefix}" "${arg_CONDA}=${arg_VERSION}" OUTPUT_QUIET)
      endif()
      set(fetched "${prefix}/include/${arg_FOLDER}")
      if(NOT EXISTS "${fetched}")
        include(FetchContent)
        FetchContent_Declare(${name} URL "${arg_URL}" URL_HASH SHA256=${arg_SHA256} DOWNLOAD_EXTRACT_TIMESTAMP ON
                             SOURCE_SUBDIR headers-only)  # has no CMakeLists.txt, so nothing is built
        FetchContent_MakeAvailable(${name})
        set(fetched "${${name}_SOURCE_DIR}/${arg_INCLUDE}/${arg_FOLDER}")
      endif()
      # Renamed into place, so that an interrupted copy is never taken for a whole one.
      file(COPY "${fetched}" DESTINATION "${cache}.partial" FILES_MATCHING PATTERN "*.h" PATTERN "*.hpp"
           PATTERN contrib EXCLUDE PATTERN tests EXCLUDE)
      file(RENAME "${cache}.partial" "${cache}")
    endif()
  endif()
  add_library(nybble_${name} INTERFACE)
  target_include_directories(nybble_${name} SYSTEM INTERFACE ${headers})
endfunction()

nybble_header_library(highway VERSION 1.4.0 OLDEST 1.2 FOLDER hwy PACKAGE hwy TARGET hwy::hwy CONDA libhwy INCLUDE .
  URL https://github.com/google/highway/archive/refs/tags/1.4.0.tar.gz
  SHA256 e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c)
nybble_header_library(json VERSION 3.12.0 OLDEST 3.11 FOLDER nlohmann PACKAGE nlohmann_json
  TARGET nlohmann_json::nlohmann_json CONDA nlohmann_json INCLUDE include
  URL https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
  SHA256 4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)
