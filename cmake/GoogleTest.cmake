# Provides GTest::gtest_main.
# In order: the copy cached in .deps/, an installed package, conda-forge's gtest, Debian's sources, the upstream archive.
set(NYBBLE_GOOGLETEST_VERSION 1.14.0)  # conda-forge's later builds need a newer libstdc++ than GCC 12's
set(googletest_cache "${PROJECT_SOURCE_DIR}/.deps/googletest-${NYBBLE_GOOGLETEST_VERSION}")

# conda-forge's package is a binary for this machine, so it is of no use to a cross build.
if(CMAKE_CROSSCOMPILING)
  find_package(GTest CONFIG QUIET)
else()
  find_package(GTest CONFIG QUIET HINTS "${googletest_cache}")
  find_program(NYBBLE_CONDA NAMES micromamba mamba conda)
  if(NOT GTest_FOUND AND NYBBLE_CONDA)
    message(STATUS "Fetching GoogleTest ${NYBBLE_GOOGLETEST_VERSION} with ${NYBBLE_CONDA}")
    execute_process(COMMAND "${NYBBLE_CONDA}" create --yes --quiet --no-deps --override-channels --channel conda-forge
                            --prefix "${googletest_cache}" "gtest=${NYBBLE_GOOGLETEST_VERSION}"
                            "gmock=${NYBBLE_GOOGLETEST_VERSION}"  # the CMake package checks for its files too
                    OUTPUT_QUIET)
    find_package(GTest CONFIG QUIET PATHS "${googletest_cache}" NO_DEFAULT_PATH)
  endif()
endif()

if(NOT GTest_FOUND)
  include(FetchContent)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  if(EXISTS /usr/src/googletest/CMakeLists.txt AND NOT FETCHCONTENT_SOURCE_DIR_GOOGLETEST)
    set(FETCHCONTENT_SOURCE_DIR_GOOGLETEST /usr/src/googletest CACHE PATH "" FORCE)
  endif()
  FetchContent_Declare(googletest
    URL "https://github.com/google/googletest/archive/refs/tags/v${NYBBLE_GOOGLETEST_VERSION}.tar.gz"
    URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7
    DOWNLOAD_EXTRACT_TIMESTAMP ON
    SYSTEM)
  FetchContent_MakeAvailable(googletest)
endif()
