# Finds Highway's headers and provides them as nybble_highway. Nothing of Highway is linked.
# In order: the copy cached in .deps/, an installed package, conda-forge's libhwy, the upstream archive.
set(NYBBLE_HIGHWAY_VERSION 1.4.0)
set(highway_cache "${PROJECT_SOURCE_DIR}/.deps/highway-${NYBBLE_HIGHWAY_VERSION}")

function(nybble_cache_highway headers)
  # Renamed into place, so that an interrupted copy is never taken for a whole one.
  file(COPY "${headers}/hwy" DESTINATION "${highway_cache}.partial" FILES_MATCHING PATTERN "*.h"
       PATTERN contrib EXCLUDE PATTERN tests EXCLUDE)
  file(RENAME "${highway_cache}.partial" "${highway_cache}")
endfunction()

if(NOT EXISTS "${highway_cache}")
  find_package(hwy 1.2 CONFIG QUIET)
  if(hwy_FOUND)
    get_target_property(highway_headers hwy::hwy INTERFACE_INCLUDE_DIRECTORIES)
  else()
    find_program(NYBBLE_CONDA NAMES micromamba mamba conda)
    set(prefix "${PROJECT_BINARY_DIR}/highway-prefix")
    if(NYBBLE_CONDA)
      message(STATUS "Fetching Highway ${NYBBLE_HIGHWAY_VERSION} with ${NYBBLE_CONDA}")
      execute_process(COMMAND "${NYBBLE_CONDA}" create --yes --quiet --no-deps --override-channels --channel conda-forge
                              --prefix "${prefix}" "libhwy=${NYBBLE_HIGHWAY_VERSION}" OUTPUT_QUIET)
    endif()
    if(EXISTS "${prefix}/include/hwy/highway.h")
      nybble_cache_highway("${prefix}/include")
    else()
      include(FetchContent)
      FetchContent_Declare(highway
        URL "https://github.com/google/highway/archive/refs/tags/${NYBBLE_HIGHWAY_VERSION}.tar.gz"
        DOWNLOAD_EXTRACT_TIMESTAMP ON
        SOURCE_SUBDIR headers-only)  # has no CMakeLists.txt, so nothing is built
      FetchContent_MakeAvailable(highway)
      nybble_cache_highway("${highway_SOURCE_DIR}")
    endif()
  endif()
endif()
if(EXISTS "${highway_cache}")
  set(highway_headers "${highway_cache}")
endif()

add_library(nybble_highway INTERFACE)
target_include_directories(nybble_highway SYSTEM INTERFACE ${highway_headers})
