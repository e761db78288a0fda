# Against an installed nybble:  cmake -S . -B build -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(train_mlp LANGUAGES CXX)

if(NOT TARGET nybble::nybble)  # it exists already if a parent project has added nybble's sources
  find_package(nybble REQUIRED)
endif()

add_executable(train_mlp train_mlp.cpp)
target_link_libraries(train_mlp PRIVATE nybble::nybble)
