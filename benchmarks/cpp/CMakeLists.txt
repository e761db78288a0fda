add_executable(nybble_benchmark benchmark.cpp)
target_link_libraries(nybble_benchmark PRIVATE nybble::nybble)
target_compile_options(nybble_benchmark PRIVATE ${nybble_warnings})
