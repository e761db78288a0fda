include(${PROJECT_SOURCE_DIR}/cmake/GoogleTest.cmake)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(nybble_tests ${test_sources})
target_link_libraries(nybble_tests PRIVATE nybble::nybble GTest::gtest_main)
# The time goes to compiling the tests, not to running their own code.
target_compile_options(nybble_tests PRIVATE ${nybble_warnings} -O1)
target_compile_definitions(nybble_tests PRIVATE NYBBLE_VECTORS_DIR="${PROJECT_SOURCE_DIR}/tests/vectors")

include(GoogleTest)
gtest_discover_tests(nybble_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)  # the tests may have more threads than cores

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME installed_package
           COMMAND ${CMAKE_COMMAND} -DLIBRARY_BUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
                   -DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed_package
                   -DCOMPILER=${CMAKE_CXX_COMPILER} "-DFLAGS=${CMAKE_CXX_FLAGS}"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()

# `--target race` runs the collectives under ThreadSanitizer. Only what its threads share is compiled again.
file(GLOB race_sources ${PROJECT_SOURCE_DIR}/src/comm/*.cpp ${PROJECT_SOURCE_DIR}/src/cpu/relay*.cpp
     ${PROJECT_SOURCE_DIR}/src/core/allocator.cpp ${PROJECT_SOURCE_DIR}/src/core/scheme.cpp)
add_executable(nybble_race EXCLUDE_FROM_ALL communicator_test.cpp ${race_sources}
               "$<FILTER:$<TARGET_OBJECTS:nybble>,EXCLUDE,/src/(comm/[a-z_]+|cpu/relay[a-z_]*|core/allocator|core/scheme)[.]cpp>")
target_compile_features(nybble_race PRIVATE cxx_std_20)
target_include_directories(nybble_race PRIVATE $<TARGET_PROPERTY:nybble,INCLUDE_DIRECTORIES>)
target_compile_options(nybble_race PRIVATE -O1 -g1 -fsanitize=thread -ffp-contract=off -fno-strict-aliasing -w)
target_link_options(nybble_race PRIVATE -fsanitize=thread)
target_link_libraries(nybble_race PRIVATE nybble_highway ${nybble_openmp} GTest::gtest_main ${CMAKE_DL_LIBS})
set_target_properties(nybble_race PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_custom_target(race nybble_race USES_TERMINAL)
