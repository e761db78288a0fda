// Reads one tensor from a file of tests/vectors.
#pragma once

#include <cstdint>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace nybble::test {

/// A safetensors file is a length, a JSON header and the data. These headers have no spaces, so a search will do.
template <class T>
std::vector<T> read_vector(const std::string& file, const std::string& name) {
  std::ifstream in(NYBBLE_VECTORS_DIR "/" + file + ".safetensors", std::ios::binary);
  in.exceptions(std::ios::failbit);
  std::uint64_t header_size = 0;
  in.read(reinterpret_cast<char*>(&header_size), sizeof header_size);
  std::string header(header_size, ' ');
  in.read(header.data(), header_size);

  const std::string key = "\"data_offsets\":[";
  const std::size_t position = header.find(key, header.find('"' + name + "\":{"));
  if (position == std::string::npos) {
    throw std::runtime_error(file + " has no tensor " + name);
  }
  std::size_t begin = 0;
  std::size_t end = 0;
  char comma = 0;
  std::istringstream(header.substr(position + key.size())) >> begin >> comma >> end;

  std::vector<T> values((end - begin) / sizeof(T));
  in.seekg(begin, std::ios::cur).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

}  // namespace nybble::test
