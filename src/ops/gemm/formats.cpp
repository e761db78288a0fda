#include "ops/gemm/formats.h"

#include <nlohmann/json.hpp>

#include "core/arithmetic.h"
#include "nybble/names.h"

namespace nybble {
namespace {

using Json = nlohmann::ordered_json;
using tuning::GemmProblem;

constexpr int kFormatVersion = 1;
constexpr Index kLargestSize = Index{1} << 40;

// Each `fields` lists a type's fields once, for writing and for reading.
void fields(auto& visit, auto& scheme, std::type_identity<Scheme> /*unused*/) {
  visit("format", scheme.format);
  visit("block_across", scheme.block.across);
  visit("block_along", scheme.block.along);
  visit("scale_format", scheme.scale_format);
  visit("rule", scheme.rule);
  visit("global_scope", scheme.global_scope);
  visit("hadamard", scheme.hadamard);
}

void fields(auto& visit, auto& problem, std::type_identity<GemmProblem> /*unused*/) {
  visit("m", problem.m);
  visit("n", problem.n);
  visit("k", problem.k);
  visit("batch", problem.batch);
  visit("groups", problem.groups);
  for (const auto& [name, operand] : {std::pair(std::string("a"), &problem.a), {"b", &problem.b}}) {
    visit(name + "_dtype", operand->dtype);
    visit(name + "_scheme", operand->scheme);
    visit(name + "_transposed", operand->transposed);
    visit(name + "_blocks_follow_sum", operand->blocks_follow_sum);
    visit(name + "_packed", operand->packed);
  }
  visit("out_dtype", problem.out_dtype);
  visit("out_scheme", problem.out_scheme);
  visit("precision", problem.precision);
  visit("narrow_cores", problem.narrow_cores);
  visit("activation", problem.activation);
  visit("alpha", problem.alpha);
  visit("c", problem.c);
  visit("bias", problem.bias);
  visit("aux", problem.aux);
  visit("backward", problem.backward);
  visit("amax", problem.amax);
  visit("bias_grad", problem.bias_grad);
  visit("device", problem.device);
  visit("threads", problem.threads);
}

template <class T>
constexpr bool kIsOptional = false;
template <class T>
constexpr bool kIsOptional<std::optional<T>> = true;

template <class T>
Json json_of(const T& value);

template <class T>
Json object_of(const T& value) {
  Json object = Json::object();
  const auto visit = [&](const std::string& name, const auto& field) { object[name] = json_of(field); };
  fields(visit, value, std::type_identity<T>());
  return object;
}

template <class T>
Json json_of(const T& value) {
  if constexpr (kIsOptional<T>) {
    return value ? json_of(*value) : Json();
  } else if constexpr (std::is_enum_v<T>) {
    return name_of(value);
  } else if constexpr (std::is_class_v<T>) {
    if constexpr (std::is_same_v<T, Scheme>) {
      for (const std::string_view name : scheme_names()) {
        if (scheme(name) == value) {
          return name;
        }
      }
    }
    const Json defaults = object_of(T{});
    Json object = object_of(value);
    for (const auto& [name, field] : defaults.items()) {
      if (object[name] == field && name != "m" && name != "n" && name != "k") {
        object.erase(name);
      }
    }
    return object;
  } else {
    return value;
  }
}

void expect(bool condition, const std::string& name, const Json& json, const char* expected) {
  if (!condition) {
    throw ValueError("", name, " is ", json.is_structured() ? std::string("an ") + json.type_name() : json.dump(),
                     ", expected ", expected);
  }
}

template <class T>
void read(const std::string& name, const Json& json, T& value) {
  if constexpr (kIsOptional<T>) {
    if (!json.is_null()) {
      read(name, json, value.emplace());
    }
  } else if constexpr (std::is_enum_v<T>) {
    expect(json.is_string(), name, json, "a name");
    value = parse<T>(name, json.get<std::string>());
  } else if constexpr (std::is_same_v<T, bool>) {
    expect(json.is_boolean(), name, json, "true or false");
    value = json.get<bool>();
  } else if constexpr (std::is_integral_v<T>) {
    expect(json.is_number_unsigned() &&
               json.get<std::uint64_t>() <= std::min<std::uint64_t>(std::numeric_limits<T>::max(), kLargestSize),
           name, json, "a size");
    value = json.get<T>();
  } else if constexpr (std::is_same_v<T, std::string>) {
    expect(json.is_string(), name, json, "a string");
    value = json.get<std::string>();
  } else {
    if constexpr (std::is_same_v<T, Scheme>) {
      if (json.is_string()) {
        value = scheme(json.get<std::string>());
        return;
      }
    }
    expect(json.is_object(), name, json, "an object");
    static const Json known = object_of(T{});
    for (const auto& field : json.items()) {
      if (!known.contains(field.key())) {
        throw ValueError("", name, " has the unknown field '", field.key(), "'");
      }
    }
    const auto visit = [&](const std::string& key, auto& field) {
      if (json.contains(key)) {
        read(key, json[key], field);
      }
    };
    fields(visit, value, std::type_identity<T>());
  }
}

const Json& field_of(const Json& object, const char* name) {
  if (!object.contains(name)) {
    throw ValueError("it has no '", name, "'");
  }
  return object[name];
}

GemmProblem problem_of(const Json& json) {
  GemmProblem problem;
  read("problem", json, problem);
  for (const char* size : {"m", "n", "k"}) {
    field_of(json, size);
  }
  for (const std::optional<Scheme>& scheme : {problem.a.scheme, problem.b.scheme, problem.out_scheme}) {
    if (scheme) {
      scheme->validate();
    }
  }
  return problem;
}

Json parse_json(std::string_view line) {
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
    if (depth > 8) {
      throw ValueError("it nests more than 8 deep");
    }
    return true;
  };
  Json json = Json::parse(line, limit_depth, false);
  if (!json.is_object()) {
    throw ValueError("it is not a whole JSON object");
  }
  return json;
}

void check_version(const Json& json) {
  expect(field_of(json, "version") == kFormatVersion, "the format's version", json["version"], "1");
}

}  // namespace

std::string GemmProblem::to_json() const { return json_of(*this).dump(); }

GemmProblem GemmProblem::from_json(std::string_view text) { return problem_of(parse_json(text)); }

std::string record_line(const StoredRecord& stored) {
  return Json{{"version", kFormatVersion},
              {"problem", json_of(stored.record.problem)},
              {"solution", stored.record.solution},
              {"microseconds", std::round(stored.record.seconds * 1e8) / 100},
              {"device", stored.device},
              {"nybble", NYBBLE_VERSION}}
      .dump();
}

StoredRecord parse_record(std::string_view line) {
  const Json json = parse_json(line);
  check_version(json);
  StoredRecord stored{{problem_of(field_of(json, "problem"))}};
  read("solution", field_of(json, "solution"), stored.record.solution);
  read("device", field_of(json, "device"), stored.device);
  const Json microseconds = json.value("microseconds", Json(0));
  expect(microseconds.is_number() && microseconds >= 0 && microseconds < 1e15, "microseconds", microseconds, "a time");
  stored.record.seconds = microseconds.get<double>() / 1e6;
  return stored;
}

std::string log_line(const tuning::LoggedProblem& logged) {
  return Json{{"version", kFormatVersion}, {"problem", json_of(logged.problem)}, {"count", logged.count}}.dump();
}

tuning::LoggedProblem parse_logged(std::string_view line) {
  const Json json = parse_json(line);
  if (!json.contains("problem")) {
    return {problem_of(json), 1};
  }
  check_version(json);
  tuning::LoggedProblem logged{problem_of(json["problem"]), 1};
  if (json.contains("count")) {
    read("count", json["count"], logged.count);
  }
  return logged;
}

}  // namespace nybble
