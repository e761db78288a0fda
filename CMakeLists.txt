cmake_minimum_required(VERSION 3.25)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" nybble_version "${version_line}")
project(nybble VERSION ${nybble_version} LANGUAGES CXX)

option(NYBBLE_PYTHON "Build the Python extension" OFF)
option(NYBBLE_DEVELOPER "Build the tests, examples and benchmarks, with warnings as errors" OFF)

if(NOT LINUX)
  message(FATAL_ERROR "The system is ${CMAKE_SYSTEM_NAME}, expected Linux.")
endif()
if((CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12) OR
   (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16))
  message(FATAL_ERROR "The compiler is ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, expected GCC 12, Clang 16 "
                      "or later. The environment variable CXX names another, as in CXX=g++-12.")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(cmake/HeaderLibraries.cmake)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  set(nybble_openmp OpenMP::OpenMP_CXX)
else()
  set(nybble_openmp gomp pthread)  # see src/cpu/parallel.cpp
endif()

set(nybble_warnings -Wall -Wextra -Wno-missing-field-initializers -Wno-psabi
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>  # wrong about std::optional
    $<$<BOOL:${NYBBLE_DEVELOPER}>:-Werror>)

# Precompiled headers take a quarter off a first build. They would defeat ccache, and slow clang-tidy by as much.
if(NYBBLE_DEVELOPER OR CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()
set(nybble_common_headers <algorithm> <array> <atomic> <cmath> <functional> <map> <memory> <memory_resource> <mutex>
    <optional> <span> <string> <vector>)

file(GLOB_RECURSE nybble_sources CONFIGURE_DEPENDS src/*.cpp)
include(cmake/EmbedKernels.cmake)
file(READ src/ops/gemm/shipped_records.jsonl nybble_shipped_records)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/ops/gemm/shipped_records.jsonl)
configure_file(src/ops/gemm/shipped_records.cpp.in shipped_records.cpp @ONLY)
add_library(nybble SHARED ${nybble_sources} ${nybble_embedded_kernels} ${PROJECT_BINARY_DIR}/shipped_records.cpp)
add_library(nybble::nybble ALIAS nybble)
target_compile_features(nybble PUBLIC cxx_std_20)
target_include_directories(nybble PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}> PRIVATE src)
# Contraction would change the bits of numerics/, in users' code too. Without traps, its selects vectorise.
target_compile_options(nybble PUBLIC -ffp-contract=off PRIVATE -fno-trapping-math -fno-strict-aliasing ${nybble_warnings})
target_link_libraries(nybble PRIVATE $<BUILD_INTERFACE:nybble_highway> $<BUILD_INTERFACE:nybble_json>
                                     ${nybble_openmp} ${CMAKE_DL_LIBS})
target_precompile_headers(nybble PRIVATE ${nybble_common_headers})
target_compile_definitions(nybble PRIVATE NYBBLE_VERSION="${PROJECT_VERSION}")

install(TARGETS nybble EXPORT nybbleTargets)
install(DIRECTORY include/ TYPE INCLUDE)
set(nybble_package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
install(EXPORT nybbleTargets NAMESPACE nybble:: DESTINATION ${nybble_package_dir})
write_basic_package_version_file(nybbleConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/nybbleConfig.cmake ${PROJECT_BINARY_DIR}/nybbleConfigVersion.cmake DESTINATION ${nybble_package_dir})

if(NYBBLE_PYTHON)
  # PyTorch's own libgomp comes first whichever is imported first, for the system may have an older one, or none.
  set_target_properties(nybble PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
  add_subdirectory(python/bindings)
endif()
if(NYBBLE_DEVELOPER)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_subdirectory(tests/emulator)
  endif()
  add_subdirectory(examples/cpp)
  add_subdirectory(benchmarks/cpp)
endif()
