# It takes the library's objects, since the kernel cache is not exported. Without libFuzzer it is only there to be linted.
add_executable(nybble_fuzz parsers.cpp $<TARGET_OBJECTS:nybble>)
target_include_directories(nybble_fuzz PRIVATE $<TARGET_PROPERTY:nybble,INCLUDE_DIRECTORIES>)
target_compile_features(nybble_fuzz PRIVATE cxx_std_20)
target_compile_options(nybble_fuzz PRIVATE ${nybble_warnings})
get_target_property(libraries nybble LINK_LIBRARIES)
target_link_libraries(nybble_fuzz PRIVATE ${libraries})
target_link_options(nybble_fuzz PRIVATE -fsanitize=fuzzer)
set_target_properties(nybble_fuzz PROPERTIES EXCLUDE_FROM_ALL ON)
