# Puts the headers that kernels compile from into the library, as nybble_embedded_kernels. The build runs this same
# file as a script to write them.
if(CMAKE_SCRIPT_MODE_FILE)
  foreach(path IN LISTS HEADERS)
    string(REGEX REPLACE "^(include|src)/" "" name "${path}")
    file(READ "${path}" text)
    string(APPEND entries "{\"${name}\", R\"header(${text})header\"},\n")
  endforeach()
  string(SHA256 digest "${entries}")
  file(WRITE "${OUTPUT}" "#include \"jit/program.h\"\nnamespace nybble::jit {\n"
       "static constexpr Header kHeaders[] = {\n${entries}};\n"
       "const EmbeddedHeaders kEmbeddedHeaders = {kHeaders, \"${digest}\"};\n}\n")
  return()
endif()

file(GLOB kernel_headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}"
     include/nybble/numerics/*.h include/nybble/kernel/*.h src/cpu/kernels/*.h src/cuda/kernels/*.h src/jit/harness/*.h)
set(nybble_embedded_kernels "${PROJECT_BINARY_DIR}/embedded_kernels.cpp")
add_custom_command(OUTPUT "${nybble_embedded_kernels}"
  COMMAND "${CMAKE_COMMAND}" "-DHEADERS=${kernel_headers}" "-DOUTPUT=${nybble_embedded_kernels}" -P "${CMAKE_CURRENT_LIST_FILE}"
  DEPENDS ${kernel_headers} "${CMAKE_CURRENT_LIST_FILE}" WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
