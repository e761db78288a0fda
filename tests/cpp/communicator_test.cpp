// Collectives and channels among threads, which share one mapping, so that the "race" preset can follow them.
#include "nybble/communicator.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

namespace nybble {
namespace {

void on_ranks(int size, const std::function<void(Communicator&)>& body, const CommunicatorOptions& options = {}) {
  const Venue venue(size);
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      Communicator world(venue.address(), rank, size, options);
      body(world);
    });
  }
}

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TensorView view(const std::vector<float>& values) { return {values.data(), {std::ssize(values)}}; }

/// Small powers of two, which the schemes here hold exactly, and so do their sums over 2, 4 or 8 ranks.
std::vector<float> pattern(std::int64_t count, int step, float factor = 1) {
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = factor * static_cast<float>(1 << (i + step) % 3);
  }
  return values;
}

/// Every rank draws the same call. A stale or early read would show another step's pattern.
void random_call(Communicator& world, std::mt19937& random, int step) {
  const auto size = static_cast<float>(world.size());
  const std::int64_t share = 3 * static_cast<std::int64_t>(random() % (random() % 8 == 0 ? 15000 : 100));
  const std::int64_t count = share * world.size();
  const char* names[] = {nullptr, nullptr, "mxfp8", "fp8"};
  CollectiveOptions options;
  if (const char* name = names[random() % 4]) {
    options.scheme = scheme(name);
    options.scheme->rule = options.scheme->rule == ScaleRule::kExact ? ScaleRule::kPow2 : options.scheme->rule;
  }
  const int root = static_cast<int>(random() % world.size());
  std::vector<float> x = pattern(count, step);
  std::vector<float> part = pattern(share, step);
  std::vector<float> out(count);
  switch (random() % 6) {
    case 0:
      options.algorithm = static_cast<Algorithm>(random() % 2);
      world.all_reduce({}, view(x), view(x), options);
      ASSERT_TRUE(x == pattern(count, step, size));
      break;
    case 1:
      world.reduce_scatter({}, view(x), view(part), options);
      ASSERT_TRUE(part == pattern(share, step, size));
      break;
    case 2:
      world.all_gather({}, view(part), view(out), options);
      ASSERT_TRUE(out == x);
      break;
    case 3:
      world.all_to_all({}, view(x), {}, view(out), {}, options);
      ASSERT_TRUE(out == x);
      break;
    case 4:
      world.broadcast({}, view(world.rank() == root ? x : out), root, options);
      ASSERT_TRUE(world.rank() == root || out == x);
      break;
    default:
      world.barrier();
  }
}

void soak(int size, int steps) {
  on_ranks(size, [&](Communicator& world) {
    std::mt19937 random(size);  // NOLINT(*-random-generator-seed)
    const Channel channel = world.channel(world.rank() ^ 1, sizeof(float));
    for (int step = 0; step < steps; ++step) {
      random_call(world, random, step);
      const auto sent = static_cast<float>(step);
      channel.put({&sent, {1}});
      channel.signal();
      channel.wait();
      EXPECT_EQ(*channel.window().as<float>(), sent);
      channel.signal();
      channel.wait();
      if (step % 100 == world.rank()) {  // so that the others fall asleep
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  });
}

TEST(Communicator, MixedCallsStayInStepWithMoreRanksThanCores) {
  const char* steps = std::getenv("NYBBLE_SOAK_STEPS");  // NOLINT(concurrency-mt-unsafe)
  for (const int size : {2, 4, 8}) {
    soak(size, steps != nullptr ? std::stoi(steps) : 150);
  }
}

#ifndef __SANITIZE_THREAD__  // which cannot follow OpenMP
TEST(Communicator, ThreadsChangeNoBit) {
  on_ranks(2, [](Communicator& world) {
    std::vector<float> x(300001);
    std::mt19937 random(world.rank());
    std::ranges::generate(x, [&] { return std::normal_distribution<float>()(random); });
    for (const std::optional<Scheme> wire : {std::optional<Scheme>(), {scheme("mxfp8")}, {scheme("fp8")}}) {
      std::vector<float> serial(x.size());
      std::vector<float> threaded(x.size());
      world.all_reduce({.threads = 1}, view(x), view(serial), {wire});
      world.all_reduce({.threads = 2}, view(x), view(threaded), {wire});
      EXPECT_TRUE(serial == threaded);
    }
  });
}
#endif

TEST(Communicator, NamesARankThatHasClosed) {
  on_ranks(3, [](Communicator& world) {
    if (world.rank() != 1) {
      EXPECT_EQ(error_of([&] { world.barrier(); }), "barrier: rank 1 has closed its communicator");
    }
  });
}

TEST(Communicator, RefusesAVenueThatDoesNotFit) {
  const Venue venue(2);
  const CommunicatorOptions impatient{.timeout = Seconds(0.01)};
  const auto join = [&](const std::string& address, int rank, int size) {
    return error_of([&] { Communicator(address, rank, size, impatient); });
  };

  EXPECT_EQ(join(venue.address(), 0, 3), "Communicator: size is 3, expected 2 like the venue's");
  EXPECT_EQ(join(venue.address(), 2, 2), "Communicator: rank is 2, expected 0 to 1");
  EXPECT_EQ(join(venue.address(), 0, 2), "Communicator: rank 1 did not answer within 0.01 s");
  EXPECT_TRUE(join(venue.address(), 0, 2).ends_with("has taken"));
  const std::string gone = Venue(2).address();
  EXPECT_TRUE(join(gone, 0, 2).ends_with("a living Venue of this user on this host"));
}

TEST(Communicator, ChannelsOfTwoSizesAreAnError) {
  on_ranks(2, [](Communicator& world) {
    const Channel channel = world.channel(1 - world.rank(), 8 << world.rank());
    channel.signal();
    EXPECT_NE(error_of([&] { channel.wait(); }).find("made this channel with"), std::string::npos);
    world.barrier();
  });
}

}  // namespace
}  // namespace nybble
