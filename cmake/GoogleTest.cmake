# Provides GTest::gtest_main.
# In order: the copy cached in .deps/, an installed package, conda-forge's gtest, the upstream archive.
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
  FetchContent_Declare(googletest
    URL "https://github.com/google/googletest/archive/refs/tags/v${NYBBLE_GOOGLETEST_VERSION}.tar.gz"
    DOWNLOAD_EXTRACT_TIMESTAMP ON
    SYSTEM)
  FetchContent_MakeAvailable(googletest)
endif()
