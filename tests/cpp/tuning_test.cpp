#include <unistd.h>

#include <fstream>

#include "support.h"

namespace nybble::test {
namespace {

class Tuning : public testing::Test {
 protected:
  void TearDown() override {
    tuning::unload();
    std::filesystem::remove(path);
  }

  const Context ctx;
  const std::filesystem::path path = testing::TempDir() + "nybble records " + std::to_string(getpid());
  const Tensor a = random_tensor({64, 256});
  const Tensor b = random_tensor({256, 64}, DType::kFloat32, 1);
};

TEST_F(Tuning, ALoggedProblemIsTunedSavedAndUsed) {
  tuning::start_log(path);
  const Tensor untuned = matmul(ctx, a, b);
  tuning::stop_log();
  const tuning::GemmProblem problem = tuning::read_log(path).entries.at(0).problem;
  const tuning::BenchResult result = tuning::tune(ctx, problem, {.seconds = 0, .rotating_bytes = 0});
  const std::string last = result.timings.back().solution;
  std::ofstream(path) << R"({"version": 1, "problem": {"m")";
  tuning::save(ctx, path, {result.problem, last});

  const tuning::Lines<tuning::Record> loaded = tuning::load(path);

  ASSERT_EQ(loaded.warnings.size(), 1);
  EXPECT_NE(loaded.warnings[0].find("line 1 is skipped"), std::string::npos);
  EXPECT_EQ(tuning::explain(ctx, a, b).origin, tuning::Origin::kTuned);
  EXPECT_EQ(tuning::explain(ctx, a, b).solution, last);
  EXPECT_TRUE(identical<TensorView>(matmul(ctx, a, b), untuned));
}

TEST_F(Tuning, AHeartbeatCanStopTheTuner) {
  const tuning::BenchOptions options{.heartbeat = [] { throw std::runtime_error("stop"); }};

  EXPECT_THROW(tuning::tune(ctx, tuning::explain(ctx, a, b).problem, options), std::runtime_error);
}

TEST_F(Tuning, ARecordThatCouldNotBeUsedIsNotSaved) {
  EXPECT_THROW(tuning::save(ctx, path, {tuning::explain(ctx, a, b).problem, "dot"}), ValueError);
  EXPECT_FALSE(std::filesystem::exists(path));
}

}  // namespace
}  // namespace nybble::test
