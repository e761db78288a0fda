add_library(nybble_emulator MODULE addresses.cpp cublaslt.cpp driver.cpp fibers.cpp nvrtc.cpp sharing.cpp)
target_compile_features(nybble_emulator PRIVATE cxx_std_20)
target_include_directories(nybble_emulator PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(nybble_emulator PRIVATE ${nybble_warnings})
target_compile_definitions(nybble_emulator PRIVATE
  HOST_COMPILER="${CMAKE_CXX_COMPILER}" SOURCE_DIR="${PROJECT_SOURCE_DIR}" KERNEL_DIR="${CMAKE_CURRENT_BINARY_DIR}/kernels")
# Threads run on the library's own harness, as users' kernels do.
target_sources(nybble_emulator PRIVATE nvjitlink.cpp user_kernels.cpp)
target_include_directories(nybble_emulator PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(nybble_emulator PRIVATE nybble::nybble ${CMAKE_DL_LIBS})

add_executable(nybble_emulator_client client.cpp)
target_compile_options(nybble_emulator_client PRIVATE ${nybble_warnings})
target_link_libraries(nybble_emulator_client PRIVATE nybble::nybble ${CMAKE_DL_LIBS})
