// The C API, through the shared library. tests/python/test_embed.py compiles it as C, and checks that each of its
// functions is called here.
#include <cstddef>
#include <cstdint>

// A field that is added later must not fall into what older programs leave as padding.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"
#include <everkernel/everkernel.h>
#pragma GCC diagnostic pop

#include <everkernel/decoder.hpp>

#include <poll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "tests/support/checkpoint.hpp"
#include "tests/support/executors.hpp"

namespace everkernel::test {
namespace {

using ::testing::HasSubstr;

/// Calls a function with the error argument added, and gives "" or the status and the text.
template <class... Parameters>
std::string failure_of(EverkernelStatus (*function)(Parameters...), auto... arguments) {
  EverkernelError* error = nullptr;
  const EverkernelStatus status = function(arguments..., &error);
  std::string text = status == EVERKERNEL_OK ? "" : std::to_string(status) + ' ' + everkernel_error_text(error);
  everkernel_release(error);
  return text;
}

void succeed(auto function, auto... arguments) {
  if (const std::string text = failure_of(function, arguments...); !text.empty()) throw std::runtime_error(text);
}

struct CAxpy {
  float a[2];
  EverkernelView x;
  EverkernelView y;
};

constexpr std::array<EverkernelField, 3> kAxpyFields{{{"a", offsetof(CAxpy, a), EVERKERNEL_FIELD_VALUE, 4, 1, 2},
                                                      {"x", offsetof(CAxpy, x), EVERKERNEL_FIELD_IN, 4, 1, 0},
                                                      {"y", offsetof(CAxpy, y), EVERKERNEL_FIELD_IN_OUT, 4, 1, 0}}};

EverkernelTypeDefinition axpy_definition() {
  return {.size = sizeof(EverkernelTypeDefinition),
          .name = "Axpy",
          .source = R"(struct Axpy {
            struct Arguments { float a[2]; everkernel::In<float> x; everkernel::InOut<float> y; };
            static __device__ void run(const Arguments& on, everkernel::Tile tile) {
              if (threadIdx.x == 0) on.y[tile.index] += on.a[0] * on.x[tile.index] + on.a[1];
            }
          };)",
          .fields = kAxpyFields.data(),
          .field_count = kAxpyFields.size(),
          .argument_bytes = sizeof(CAxpy),
          .tiles = [](void*, const void* at, std::int32_t) { return static_cast<const CAxpy*>(at)->y.bytes / 4; },
          .cpu =
              [](void*, const void* at, std::uint32_t tile, std::uint32_t) {
                const auto& [a, x, y] = *static_cast<const CAxpy*>(at);
                static_cast<float*>(y.data)[tile] += a[0] * static_cast<const float*>(x.data)[tile] + a[1];
              }};
}

/// A Runtime, and all handles made through it, which are released oldest first.
class CClient {
 public:
  explicit CClient(Device device = Device::cpu, int check_architecture = 0) {
    const EverkernelRuntimeOptions options{.size = sizeof(options),
                                           .device = static_cast<std::int32_t>(device),
                                           .sms = 3,
                                           .check_architecture = check_architecture};
    runtime = make<EverkernelRuntime>(everkernel_runtime_create, &options);
  }
  CClient(const CClient&) = delete;
  CClient& operator=(const CClient&) = delete;
  ~CClient() { std::ranges::for_each(handles_, everkernel_release); }

  template <class Handle>
  Handle* make(auto function, auto... arguments) {
    Handle* handle = nullptr;
    succeed(function, arguments..., &handle);
    handles_.push_back(handle);
    return handle;
  }

  EverkernelView upload(const std::vector<float>& values) {
    EverkernelBuffer* buffer = nullptr;
    EverkernelView view{};
    succeed(everkernel_runtime_allocate, runtime, values.size() * 4, EVERKERNEL_MEMORY_DEVICE, &buffer, &view);
    handles_.push_back(buffer);
    succeed(everkernel_runtime_copy, runtime, view.data, values.data(), view.bytes);
    return view;
  }

  [[nodiscard]] std::vector<float> download(EverkernelView view) const {
    std::vector<float> values(view.bytes / 4);
    succeed(everkernel_runtime_copy, runtime, values.data(), view.data, view.bytes);
    return values;
  }

  EverkernelTask* task(const CAxpy& arguments, const EverkernelTypeDefinition& definition = axpy_definition()) {
    if (type == nullptr) type = make<EverkernelType>(everkernel_type_create, &definition);
    return make<EverkernelTask>(everkernel_task_create, type, &arguments, sizeof(arguments));
  }

  EverkernelDecoder* decoder(const TinyCheckpoint& checkpoint, const EverkernelDecoderOptions* options = nullptr) {
    auto* model = make<EverkernelModel>(everkernel_model_load, runtime, checkpoint.folder().c_str(), nullptr);
    return make<EverkernelDecoder>(everkernel_decoder_create, model, options);
  }

  EverkernelRuntime* runtime = nullptr;
  EverkernelType* type = nullptr;

 private:
  std::vector<void*> handles_;
};

std::vector<std::int32_t> read_to_end(EverkernelRequest* request) {
  std::vector<std::int32_t> ids;
  for (std::int32_t id = 0; succeed(everkernel_request_next, request, &id), id >= 0;) ids.push_back(id);
  return ids;
}

constexpr std::array<std::int32_t, 3> kCPrompt{5, 17, 42};

EVERKERNEL_SUITE(CApi);

TEST_P(CApi, GraphOrdersItsTasksAndTakesChangesAndRepeats) {
  CClient c(GetParam());
  const EverkernelView x = c.upload({1, 2, 3, 4, 5});
  const EverkernelView y = c.upload({0, 0, 0, 0, 0});
  auto* graph = c.make<EverkernelGraph>(everkernel_graph_create);
  std::size_t second = 0;
  succeed(everkernel_graph_add, graph, c.task({{3, 0}, x, y}), nullptr);
  succeed(everkernel_graph_add, graph, c.task({{2, 1}, y, x}), &second);
  auto* program = c.make<EverkernelProgram>(everkernel_runtime_compile, c.runtime, graph);
  succeed(everkernel_ticket_wait, c.make<EverkernelTicket>(everkernel_runtime_submit, c.runtime, program, nullptr));
  EXPECT_EQ(c.download(x), (std::vector<float>{8, 15, 22, 29, 36}));

  const EverkernelChange change{second, c.task({{0, 1}, y, x})};
  const EverkernelSubmitOptions options{.size = sizeof(options), .changes = &change, .change_count = 1, .runs = 10};
  succeed(everkernel_runtime_submit, c.runtime, program, &options, nullptr);
  EXPECT_EQ(c.download(x), (std::vector<float>{18, 25, 32, 39, 46}));
  EXPECT_THAT(failure_of(everkernel_graph_order, graph, 0, 2), HasSubstr("1 There is no task 2"));
}

TEST_P(CApi, AGraphHoldsLoopsAndConditionsAndATaskKnowsItsIteration) {
  CClient c(GetParam());
  EverkernelTypeDefinition definition = axpy_definition();
  definition.source = R"(struct Axpy {
    struct Arguments { float a[2]; everkernel::In<float> x; everkernel::InOut<float> y; };
    static __device__ void run(const Arguments& on, everkernel::Tile tile) {
      if (threadIdx.x == 0) on.y[0] += on.a[0] * tile.iteration + on.a[1];
    }
  };)";
  definition.cpu = [](void*, const void* at, std::uint32_t, std::uint32_t) {
    const auto& [a, x, y] = *static_cast<const CAxpy*>(at);
    *static_cast<float*>(y.data) += a[0] * static_cast<float>(everkernel_tile_iteration()) + a[1];
  };
  const EverkernelView zero = c.upload({0});
  const EverkernelView y = c.upload({0});
  auto* graph = c.make<EverkernelGraph>(everkernel_graph_create);
  succeed(everkernel_graph_begin_repeat, graph, static_cast<const std::uint32_t*>(zero.data), 5);
  succeed(everkernel_graph_add, graph, c.task({{1, 0}, {}, y}, definition), nullptr);
  EverkernelProgram* unfinished = nullptr;
  EXPECT_THAT(failure_of(everkernel_runtime_compile, c.runtime, graph, &unfinished), HasSubstr("has not been ended"));
  succeed(everkernel_graph_end, graph);
  for (const auto& [word, amount] : {std::pair(zero, 1000.0F), std::pair(y, 100.0F)}) {
    succeed(everkernel_graph_begin_when, graph, static_cast<const std::uint32_t*>(word.data));
    succeed(everkernel_graph_add, graph, c.task({{0, amount}, {}, y}), nullptr);
    succeed(everkernel_graph_end, graph);
  }
  EXPECT_THAT(failure_of(everkernel_graph_end, graph), HasSubstr("no loop or condition to end"));
  auto* program = c.make<EverkernelProgram>(everkernel_runtime_compile, c.runtime, graph);
  succeed(everkernel_runtime_submit, c.runtime, program, nullptr, nullptr);
  EXPECT_EQ(c.download(y), std::vector{110.0F});
}

TEST_P(CApi, ALoneTaskRunsAndItsTicketBecomesReady) {
  CClient c(GetParam());
  const EverkernelView y = c.upload({10, 20});
  EverkernelTask* task = c.task({{2, 1}, c.upload({1, 2}), y});
  succeed(everkernel_runtime_prepare, c.runtime, &task, 1);
  const EverkernelSubmitOptions twice{.size = sizeof(twice), .runs = 2};
  auto* ticket = c.make<EverkernelTicket>(everkernel_runtime_submit_task, c.runtime, task, &twice);
  succeed(everkernel_runtime_park, c.runtime);
  std::int32_t ready = 0;
  succeed(everkernel_ticket_ready, ticket, &ready);
  EXPECT_EQ(ready, 1);
  EXPECT_EQ(c.download(y), (std::vector<float>{16, 30}));

  const std::string ordered = failure_of(everkernel_runtime_run_before, c.runtime, nullptr);
  EXPECT_EQ(ordered.substr(0, 2), on_gpu() ? "" : "1 ") << ordered;
}

TEST(CApiTickets, OneIsNotReadyWhileItsCommandRepeats) {
  CClient c;
  const EverkernelView y = c.upload({0});
  EverkernelTask* task = c.task({{0, 0}, y, y});
  succeed(everkernel_runtime_prepare, c.runtime, &task, 1);
  auto* stop = static_cast<std::uint32_t*>(c.upload({0}).data);
  const EverkernelSubmitOptions options{.size = sizeof(options), .until = stop};
  auto* ticket = c.make<EverkernelTicket>(everkernel_runtime_submit_task, c.runtime, task, &options);
  std::int32_t ready = 1;
  succeed(everkernel_ticket_ready, ticket, &ready);
  EXPECT_EQ(ready, 0);
  std::atomic_ref(*stop).store(1);
  succeed(everkernel_ticket_wait, ticket);
}

TEST(CApiVersion, IsTheProjects) { EXPECT_STREQ(everkernel_version(), EVERKERNEL_VERSION); }

TEST(CApiTypes, DeviceChecksTheDescribedStruct) {
  CClient right(Device::cpu, 90);
  EverkernelTask* task = right.task({});
  EXPECT_EQ(failure_of(everkernel_runtime_prepare, right.runtime, &task, 1), "");

  std::array fields = kAxpyFields;
  fields[1].floating = 0;
  EverkernelTypeDefinition definition = axpy_definition();
  definition.fields = fields.data();
  EXPECT_THAT(failure_of(everkernel_runtime_replace_type, right.runtime, right.type, &definition),
              HasSubstr("cannot change its arguments"));
  CClient wrong(Device::cpu, 90);
  task = wrong.task({}, definition);
  EXPECT_THAT(failure_of(everkernel_runtime_prepare, wrong.runtime, &task, 1),
              ::testing::AllOf(::testing::StartsWith("3 "), HasSubstr("its argument x,")));
}

TEST(CApiTypes, BlocksAndOptionsReachTheCompiler) {
  EverkernelTypeDefinition definition = axpy_definition();
  const std::string source = std::string("__device__ void unused() { int idle; }\n") + definition.source;
  const char* const options[] = {"--diag-error=177", nullptr};
  definition.source = source.c_str();
  definition.compiler_options = options;
  CClient c(Device::cpu, 90);
  EverkernelTask* task = c.task({}, definition);
  EXPECT_THAT(failure_of(everkernel_runtime_prepare, c.runtime, &task, 1), HasSubstr("never referenced"));

  const std::string for_two = std::string("static_assert(everkernel::kBlocksPerSm == 2);") + axpy_definition().source;
  definition = axpy_definition();
  definition.source = for_two.c_str();
  definition.blocks_per_sm = 2;
  CClient other(Device::cpu, 90);
  task = other.task({}, definition);
  EXPECT_EQ(failure_of(everkernel_runtime_prepare, other.runtime, &task, 1), "");
}

TEST(CApiTypes, FastMathReachesTheCompiler) {
  EverkernelTypeDefinition definition = axpy_definition();
  const std::string source = std::string("static_assert(&expf != &::expf);") + definition.source;
  definition.source = source.c_str();
  definition.fast_math = 1;
  CClient c(Device::cpu, 90);
  EverkernelTask* task = c.task({}, definition);
  EXPECT_EQ(failure_of(everkernel_runtime_prepare, c.runtime, &task, 1), "");
}

TEST(CApiTypes, AViewMustBeAlignedAsTheDeviceNeedsIt) {
  // C tells the same of both: elements of 4 bytes that are no floats.
  std::array fields = kAxpyFields;
  fields[1].floating = fields[2].floating = 0;
  EverkernelTypeDefinition definition = axpy_definition();
  definition.fields = fields.data();
  definition.source = R"(struct Axpy {
    struct Colour { char parts[4]; };
    struct Arguments { float a[2]; everkernel::In<Colour> x; everkernel::InOut<int> y; };
    static __device__ void run(const Arguments&, everkernel::Tile) {}
  };)";
  CClient client(Device::cpu, 90);
  const EverkernelView shifted{static_cast<char*>(client.upload({1, 2}).data) + 2, 4};
  EverkernelTask* task = client.task({.x = shifted}, definition);
  succeed(everkernel_runtime_prepare, client.runtime, &task, 1);
  EXPECT_EQ(failure_of(everkernel_runtime_submit_task, client.runtime, task, nullptr, nullptr), "");
  EXPECT_THAT(failure_of(everkernel_runtime_submit_task, client.runtime, client.task({.y = shifted}), nullptr, nullptr),
              HasSubstr("type Axpy, `y` is misaligned"));

  // Floats need no compiler to tell.
  CClient plain;
  task = plain.task({.x = shifted});
  succeed(everkernel_runtime_prepare, plain.runtime, &task, 1);
  EXPECT_THAT(failure_of(everkernel_runtime_submit_task, plain.runtime, task, nullptr, nullptr),
              HasSubstr("type Axpy, `x` is misaligned"));
}

TEST(CApiTypes, ImpossibleFieldsAndViewsAreRefused) {
  const auto refusal = [](const EverkernelField& field) {
    EverkernelTypeDefinition definition = axpy_definition();
    definition.fields = &field;
    definition.field_count = 1;
    EverkernelType* type = nullptr;
    return failure_of(everkernel_type_create, &definition, &type);
  };
  for (const char* name : {"", "1a", "a.", "a[b]", "a[1", "a) || (1"}) {
    EXPECT_THAT(refusal({name, 0, EVERKERNEL_FIELD_VALUE, 4}), HasSubstr("cannot be the name"));
  }
  EXPECT_THAT(refusal({"a", 0, EVERKERNEL_FIELD_VALUE, 3}), HasSubstr("elements of 3 bytes"));
  EXPECT_THAT(refusal({"a", 4, EVERKERNEL_FIELD_IN, 4}), HasSubstr("must be aligned"));
  EXPECT_THAT(refusal({"a", 0, EVERKERNEL_FIELD_VALUE, 4, 1, ~0U}), HasSubstr("`a[10]` must"));
  EXPECT_THAT(refusal({"a", 0, 8, 4}), HasSubstr("`role` is 8"));

  CClient c;
  c.task({});
  const CAxpy arguments{.y = {nullptr, 8}};
  EverkernelTask* task = nullptr;
  EXPECT_THAT(failure_of(everkernel_task_create, c.type, &arguments, sizeof(arguments), &task), HasSubstr("view `y`"));
  EXPECT_THAT(failure_of(everkernel_task_create, c.type, &arguments, 8, &task), HasSubstr("takes 40 bytes"));
  EXPECT_EQ(task, nullptr);
}

TEST_P(CApi, DecodesAsCppDoes) {
  const TinyCheckpoint checkpoint;
  Request expected = Decoder(Model::load(make_runtime(3), checkpoint.folder()))
                         .generate(kCPrompt, {.max_tokens = 12, .temperature = 2, .seed = 7, .logit_bias = {{9, 3}}});
  expected.wait();

  CClient c(GetParam());
  const std::int32_t biased = 9;
  const float bias = 3;
  const EverkernelRequestOptions options{.size = sizeof(options),
                                         .max_tokens = 12,
                                         .temperature = 2,
                                         .seed = 7,
                                         .bias_ids = &biased,
                                         .biases = &bias,
                                         .bias_count = 1};
  auto* request = c.make<EverkernelRequest>(everkernel_decoder_generate, c.decoder(checkpoint), kCPrompt.data(),
                                            kCPrompt.size(), &options);
  EXPECT_EQ(read_to_end(request).size(), 12);
  std::vector<std::int32_t> all(15);
  std::size_t length = 0;
  succeed(everkernel_request_tokens, request, all.data(), all.size(), &length);
  EXPECT_EQ(all, expected.tokens());
  EverkernelRequestState state{.size = sizeof(state)};
  succeed(everkernel_request_state, request, &state);
  EXPECT_EQ(state.finish, EVERKERNEL_FINISH_LENGTH);
}

TEST(CApiDecoding, AModelAndItsDecoderTellWhatTheyDoInCpp) {
  const TinyCheckpoint checkpoint;
  const Model expected = Model::load(Runtime({.device = Device::cpu, .sms = 3}), checkpoint.folder());
  CClient c;
  auto* model = c.make<EverkernelModel>(everkernel_model_load, c.runtime, checkpoint.folder().c_str(), nullptr);
  EverkernelModelInfo info{.size = sizeof(info)};
  succeed(everkernel_model_info, model, &info);
  EXPECT_EQ(info.name, expected.info().name);
  EXPECT_EQ(info.hidden, expected.info().hidden);
  EXPECT_EQ(info.layers, expected.info().layers);
  EXPECT_EQ(info.vocabulary, expected.info().vocabulary);
  EXPECT_EQ(info.context, expected.info().context);
  EXPECT_EQ(std::vector(info.eos_ids, info.eos_ids + info.eos_count), expected.info().eos_ids);
  EXPECT_EQ(info.step_weight_bytes, expected.info().step_weight_bytes);
  EXPECT_EQ(info.kv_bytes_per_token, expected.info().kv_bytes_per_token);
  EXPECT_EQ(info.weight_bytes, expected.info().weight_bytes);
  EXPECT_EQ(info.parameters, expected.info().parameters);

  const EverkernelDecoderOptions options{.size = sizeof(options), .cache_tokens = 32};
  std::size_t length = 0;
  succeed(everkernel_decoder_max_length, c.make<EverkernelDecoder>(everkernel_decoder_create, model, &options),
          &length);
  EXPECT_EQ(length, Decoder(expected, {.cache_tokens = 32}).max_length());
}

TEST(CApiDecoding, WeightsAreCompressedUnlessThatIsTurnedOff) {
  const TinyCheckpoint checkpoint({.hidden = 64, .layers = 1, .heads = 2, .head_dim = 32, .ffn = 128});
  CClient c;
  const auto bytes_with = [&](const EverkernelLoadOptions& options) {
    auto* model = c.make<EverkernelModel>(everkernel_model_load, c.runtime, checkpoint.folder().c_str(), &options);
    EverkernelModelInfo info{.size = sizeof(info)};
    succeed(everkernel_model_info, model, &info);
    return info.weight_bytes;
  };
  EverkernelLoadOptions options{.size = sizeof(options)};
  const std::size_t by_default = bytes_with(options);
  options.compress = EVERKERNEL_COMPRESS_OFF;
  EXPECT_LT(by_default, bytes_with(options));

  options.compress = 3;
  EverkernelModel* model = nullptr;
  EXPECT_THAT(failure_of(everkernel_model_load, c.runtime, checkpoint.folder().c_str(), &options, &model),
              HasSubstr("`compress` is 3"));
  options.size = offsetof(EverkernelLoadOptions, dtype);  // An older program's struct ends here.
  EXPECT_EQ(bytes_with(options), by_default);
}

TEST(CApiDecoding, ADrafterDraftsUnlessZeroTokensAreMeant) {
  const TinyCheckpoint checkpoint;
  const std::string folder = checkpoint.folder();
  CClient c;
  const EverkernelLoadOptions loading{.size = sizeof(loading), .draft = folder.c_str(), .has_draft_quantize = 1};
  auto* model = c.make<EverkernelModel>(everkernel_model_load, c.runtime, folder.c_str(), &loading);
  const auto accepted = [&](int draft_tokens) {
    const EverkernelDecoderOptions options{
        .size = sizeof(options), .cache_tokens = 64, .has_draft_tokens = 1, .draft_tokens = draft_tokens};
    auto* decoder = c.make<EverkernelDecoder>(everkernel_decoder_create, model, &options);
    const EverkernelRequestOptions nine{.size = sizeof(nine), .max_tokens = 9};
    read_to_end(c.make<EverkernelRequest>(everkernel_decoder_generate, decoder, kCPrompt.data(), 3, &nine));
    EverkernelDecoderStatistics statistics{.size = sizeof(statistics)};
    succeed(everkernel_decoder_statistics, decoder, &statistics);
    return statistics.accepted;
  };
  EXPECT_EQ(accepted(3), 6);
  EXPECT_EQ(accepted(0), 0);
}

TEST(CApiDecoding, ZeroGivesANewSeedAndLetsAFilterSampleUnlessItIsMeant) {
  const TinyCheckpoint checkpoint;
  CClient c;
  const EverkernelDecoderOptions two{.size = sizeof(two), .max_running = 2};
  auto* decoder = c.decoder(checkpoint, &two);
  std::int32_t running = 0;
  succeed(everkernel_decoder_max_running, decoder, &running);
  EXPECT_EQ(running, 2);

  EverkernelRequestOptions options{.size = sizeof(options), .max_tokens = 30, .top_k = 50};
  const auto run = [&] {
    auto* request = c.make<EverkernelRequest>(everkernel_decoder_generate, decoder, kCPrompt.data(), 3, &options);
    EverkernelRequestState state{.size = sizeof(state)};
    succeed(everkernel_request_state, request, &state);
    return std::pair(read_to_end(request), state.seed);
  };
  const auto first = run();
  EXPECT_NE(run().first, first.first);
  options.seed = first.second;
  EXPECT_EQ(run(), first);

  options = {.size = sizeof(options), .max_tokens = 30, .has_seed = 1};
  const auto greedy = run();
  EXPECT_EQ(greedy.second, 0);
  options.top_k = 50;
  options.has_temperature = 1;
  EXPECT_EQ(run(), greedy);
}

TEST(CApiWaits, TheHookEndsOneAndItsCommandGoesOn) {
  CClient c;
  const EverkernelRuntimeOptions options{
      .size = sizeof(options), .device = EVERKERNEL_DEVICE_CPU, .sms = 1, .interrupt = [](void*) { return 1; }};
  auto* runtime = c.make<EverkernelRuntime>(everkernel_runtime_create, &options);
  auto* program =
      c.make<EverkernelProgram>(everkernel_runtime_compile, runtime, c.make<EverkernelGraph>(everkernel_graph_create));
  std::uint32_t stop = 0;
  const EverkernelSubmitOptions repeat{.size = sizeof(repeat), .until = &stop};
  auto* ticket = c.make<EverkernelTicket>(everkernel_runtime_submit, runtime, program, &repeat);
  EXPECT_THAT(failure_of(everkernel_ticket_wait, ticket), ::testing::StartsWith("8 The wait was interrupted"));
  std::atomic_ref(stop).store(1);
  for (std::int32_t ready = 0; ready == 0;) succeed(everkernel_ticket_ready, ticket, &ready);
}

TEST(CApiDecoding, EitherStepGivesThePollsTheTokensOfNext) {
  const TinyCheckpoint checkpoint;
  CClient c;
  auto* decoder = c.decoder(checkpoint);
  const EverkernelRequestOptions options{.size = sizeof(options), .max_tokens = 4, .ignore_eos = 1};
  const auto start = [&] {
    return c.make<EverkernelRequest>(everkernel_decoder_generate, decoder, kCPrompt.data(), kCPrompt.size(), &options);
  };
  const std::vector<std::int32_t> expected = read_to_end(start());
  ASSERT_EQ(expected.size(), 4);
  for (const auto step : {everkernel_decoder_step, everkernel_decoder_try_step}) {
    EverkernelRequest* request = start();
    std::int32_t id = 0;
    succeed(everkernel_request_poll, request, &id);
    EXPECT_EQ(id, -1);
    for (std::int32_t busy = 1; busy != 0;) succeed(step, decoder, &busy);
    for (const std::int32_t next : expected) {
      succeed(everkernel_request_poll, request, &id);
      EXPECT_EQ(id, next);
    }
  }
}

TEST(CApiDecoding, AWatcherTellsWhatTheThreadHasDone) {
  const TinyCheckpoint checkpoint;
  CClient c;
  auto* decoder = c.decoder(checkpoint);
  auto* watcher = c.make<EverkernelWatcher>(everkernel_watcher_create);
  const EverkernelRequestOptions options{.size = sizeof(options), .max_tokens = 4, .ignore_eos = 1};
  auto* request =
      c.make<EverkernelRequest>(everkernel_decoder_generate, decoder, kCPrompt.data(), kCPrompt.size(), &options);
  succeed(everkernel_watcher_add, watcher, request, 9);
  std::uint64_t key = 0;
  std::int32_t found = 1;
  succeed(everkernel_watcher_take, watcher, &key, &found);
  EXPECT_EQ(found, 0);
  EverkernelRequestState state{.size = sizeof(state)};
  succeed(everkernel_request_state, request, &state);
  EXPECT_TRUE(state.ready == 0 && state.queue_seconds < 0 && state.first_token_seconds < 0);

  succeed(everkernel_decoder_start_thread, decoder);
  pollfd wanted{.events = POLLIN};
  succeed(everkernel_watcher_descriptor, watcher, &wanted.fd);
  ASSERT_EQ(poll(&wanted, 1, 120'000), 1);
  succeed(everkernel_watcher_take, watcher, &key, &found);
  EXPECT_TRUE(found == 1 && key == 9);
  succeed(everkernel_request_state, request, &state);
  EXPECT_TRUE(state.ready == 1 && state.queue_seconds >= 0 && state.first_token_seconds >= state.queue_seconds);
  succeed(everkernel_decoder_stop_thread, decoder);
  EXPECT_EQ(read_to_end(request).size(), 4);
  succeed(everkernel_decoder_device_error, decoder);
}

TEST(CApiDecoding, AStateAgreesWithItselfWhileTheThreadSteps) {
  const TinyCheckpoint checkpoint;
  CClient c;
  auto* decoder = c.decoder(checkpoint);
  succeed(everkernel_decoder_start_thread, decoder);
  const EverkernelRequestOptions options{
      .size = sizeof(options), .max_tokens = 30, .ignore_eos = 1, .lock_step = EVERKERNEL_LOCK_STEP_LOGITS};
  auto* request =
      c.make<EverkernelRequest>(everkernel_decoder_generate, decoder, kCPrompt.data(), kCPrompt.size(), &options);
  for (EverkernelRequestState state{.size = sizeof(state)}; state.finish == EVERKERNEL_RUNNING;) {
    succeed(everkernel_request_state, request, &state);
    ASSERT_EQ(state.logit_count, state.waiting * 101);
    ASSERT_TRUE(state.ready == 0 || state.waiting == 1 || state.length > kCPrompt.size());
    if (state.waiting == 1) succeed(everkernel_request_resume, request, 7, nullptr, 0);
  }
  EXPECT_EQ(read_to_end(request), std::vector(30, 7));
}

TEST(CApiDecoding, ScoresAndScopesAreThoseOfCpp) {
  const TinyCheckpoint checkpoint;
  CClient c;
  auto* decoder = c.decoder(checkpoint);
  const std::vector<std::int32_t> prompt(20, 7);
  const auto compute = [&](EverkernelRequestOptions options) {
    options.size = sizeof(options);
    options.input_only = 1;
    auto* request =
        c.make<EverkernelRequest>(everkernel_decoder_generate, decoder, prompt.data(), prompt.size(), &options);
    read_to_end(request);
    return request;
  };
  EverkernelRequest* scored = compute({.top_count = 2, .score_prompt = 1, .scope = "one"});
  compute({.scope = "other"});
  EverkernelRequestState state{.size = sizeof(state)};
  succeed(everkernel_request_state, compute({.scope = "one"}), &state);
  EXPECT_TRUE(state.prompt_tokens == 20 && state.cached_tokens == 16);
  EverkernelDecoderStatistics statistics{.size = sizeof(statistics)};
  succeed(everkernel_decoder_statistics, decoder, &statistics);
  EXPECT_TRUE(statistics.turns == 3 && statistics.prompt_tokens == 60 && statistics.cached_tokens == 16);

  Decoder own(Model::load(Runtime({.device = Device::cpu, .sms = 1}), checkpoint.folder()));
  Request expected = own.generate(prompt, {.max_tokens = 0, .score_prompt = true});
  expected.wait();
  std::size_t count = 0;
  succeed(everkernel_request_prompt_scores, scored, &count);
  ASSERT_EQ(count, 19);
  EverkernelToken token{.size = sizeof(token)};
  succeed(everkernel_request_prompt_score, scored, 18, &token);
  EXPECT_EQ(token.log_probability, expected.prompt_scores().at(18).log_probability);
  EXPECT_EQ(token.top_count, 2);
  EXPECT_THAT(failure_of(everkernel_request_prompt_score, scored, 19, &token), HasSubstr("There is no score 19"));
}

TEST(CApiDecoding, ACancelledRequestGivesNoToken) {
  const TinyCheckpoint checkpoint;
  CClient c;
  auto* request = c.make<EverkernelRequest>(everkernel_decoder_generate, c.decoder(checkpoint), kCPrompt.data(),
                                            kCPrompt.size(), nullptr);
  succeed(everkernel_request_cancel, request);
  EXPECT_THAT(read_to_end(request), ::testing::IsEmpty());
  EverkernelRequestState state{.size = sizeof(state)};
  succeed(everkernel_request_state, request, &state);
  EXPECT_EQ(state.finish, EVERKERNEL_FINISH_CANCELLED);
}

TEST(CApiDecoding, LockStepTakesTokensAndMasksAndAForkRepeatsARewind) {
  const TinyCheckpoint checkpoint;
  CClient c;
  EverkernelRequestOptions options{
      .size = sizeof(options), .max_tokens = 2, .top_count = 3, .lock_step = EVERKERNEL_LOCK_STEP_LOGITS};
  auto* request = c.make<EverkernelRequest>(everkernel_decoder_generate, c.decoder(checkpoint), kCPrompt.data(),
                                            kCPrompt.size(), &options);
  std::int32_t waiting = 0;
  succeed(everkernel_request_wait, request, &waiting);
  succeed(everkernel_request_resume, request, 77, nullptr, 0);
  succeed(everkernel_request_wait, request, &waiting);
  EverkernelRequestState state{.size = sizeof(state)};
  succeed(everkernel_request_state, request, &state);
  ASSERT_EQ(state.logit_count, 101);
  const auto best = std::max_element(state.logits, state.logits + 101) - state.logits;
  const std::array<std::uint32_t, 4> only_33{0, 2};
  succeed(everkernel_request_resume, request, -1, only_33.data(), only_33.size());
  EXPECT_EQ(read_to_end(request), (std::vector{77, 33}));
  EverkernelToken token{.size = sizeof(token)};
  succeed(everkernel_request_token, request, &token);
  ASSERT_EQ(token.top_count, 3);
  EXPECT_EQ(token.top[0].token, best);

  options = {.size = sizeof(options), .max_tokens = 5};
  succeed(everkernel_request_rewind, request, 4);
  const auto forked = read_to_end(c.make<EverkernelRequest>(everkernel_request_fork, request, nullptr, 0, &options));
  succeed(everkernel_request_extend, request, nullptr, 0, &options);
  EXPECT_EQ(read_to_end(request), forked);
  EXPECT_EQ(forked.at(0), best);
}

TEST(CApiDecoding, FormatsAndDraftsGiveTheLogitsOfCpp) {
  const TinyCheckpoint checkpoint({.hidden = 64, .heads = 4, .head_dim = 16, .ffn = 128});
  const Runtime runtime({.device = Device::cpu, .sms = 3});
  Request expected =
      Decoder(Model::load(runtime, checkpoint.folder(), {.dtype = DataType::fp16, .quantize = Quantization::int4}),
              {.cache_format = {32, KvType::int8}})
          .generate(kCPrompt, {.max_tokens = 8, .keep_logits = true});
  Token last;
  for (const Token& token : expected) last = token;

  CClient c;
  const EverkernelLoadOptions load{
      .size = sizeof(load), .quantize = EVERKERNEL_QUANTIZE_INT4, .dtype = EVERKERNEL_DTYPE_FP16};
  auto* model = c.make<EverkernelModel>(everkernel_model_load, c.runtime, checkpoint.folder().c_str(), &load);
  const EverkernelDecoderOptions format{
      .size = sizeof(format), .cache_tokens = 64, .page_tokens = 32, .kv_type = EVERKERNEL_KV_INT8};
  auto* decoder = c.make<EverkernelDecoder>(everkernel_decoder_create, model, &format);
  const EverkernelRequestOptions options{.size = sizeof(options), .max_tokens = 8, .keep_logits = 1};
  auto* request = c.make<EverkernelRequest>(everkernel_decoder_generate, decoder, kCPrompt.data(), 3, &options);
  succeed(everkernel_request_propose, request, expected.tokens().data() + 3, 5);
  read_to_end(request);
  EverkernelToken token{.size = sizeof(token)};
  succeed(everkernel_request_token, request, &token);
  EXPECT_EQ(std::vector(token.logits, token.logits + token.logit_count), last.logits);
  EverkernelDecoderStatistics statistics{.size = sizeof(statistics)};
  succeed(everkernel_decoder_statistics, decoder, &statistics);
  EXPECT_EQ(statistics.pages, 2);
  EXPECT_GT(statistics.accepted, 0);
}

TEST(CApiDecoding, LooksForAnAdapterWhereItIsTold) {
  const TinyCheckpoint checkpoint;
  const CClient c;
  const EverkernelLoadOptions load{.size = sizeof(load), .adapter = "tuned"};
  EverkernelModel* model = nullptr;
  EXPECT_THAT(failure_of(everkernel_model_load, c.runtime, checkpoint.folder().c_str(), &load, &model),
              HasSubstr("tuned: there is no adapter_config.json"));
}

TEST(CApiDecoding, OwnTaskChangesTheLogits) {
  const TinyCheckpoint checkpoint;
  CClient c;
  const auto favour_60 = [](void* user, EverkernelGraph* graph, const EverkernelStepLogits* step) {
    const EverkernelView logit{static_cast<float*>(step->logits.data) + 60, 4};
    return everkernel_graph_add(graph, static_cast<CClient*>(user)->task({{0, 1000}, logit, logit}), nullptr, nullptr);
  };
  const EverkernelDecoderOptions options{.size = sizeof(options), .before_sampling = favour_60, .user = &c};
  const EverkernelRequestOptions three{.size = sizeof(three), .max_tokens = 3};
  auto* decoder = c.decoder(checkpoint, &options);
  EXPECT_EQ(read_to_end(c.make<EverkernelRequest>(everkernel_decoder_generate, decoder, kCPrompt.data(), 1, &three)),
            (std::vector{60, 60, 60}));
}

TEST(CApiBoundary, NullAndWrongArgumentsAreErrors) {
  CClient c;
  auto* graph = c.make<EverkernelGraph>(everkernel_graph_create);
  std::array<std::uint64_t, 4> other_memory{};
  const auto park = [](void* handle) {
    return failure_of(everkernel_runtime_park, static_cast<EverkernelRuntime*>(handle));
  };
  EXPECT_EQ(park(nullptr), "1 The call needs an EverkernelRuntime, but was given NULL.");
  EXPECT_THAT(park(graph), HasSubstr("given an EverkernelGraph"));
  EXPECT_THAT(park(other_memory.data()), HasSubstr("no handle"));
  EXPECT_EQ(everkernel_runtime_park(nullptr, nullptr), EVERKERNEL_INVALID_ARGUMENT);
  EXPECT_THAT(failure_of(everkernel_graph_create, nullptr), HasSubstr("`graph` must not be NULL"));
  EXPECT_THAT(failure_of(everkernel_runtime_prepare, c.runtime, nullptr, 1), HasSubstr("`tasks` must not be NULL"));
  EXPECT_THAT(failure_of(everkernel_runtime_copy, c.runtime, nullptr, graph, 1), HasSubstr("`to` must not be NULL"));
  EXPECT_STRNE(everkernel_error_text(nullptr), "");

  EverkernelModel* model = nullptr;
  EXPECT_THAT(failure_of(everkernel_model_load, c.runtime, nullptr, nullptr, &model), HasSubstr("`source`"));
  EXPECT_THAT(failure_of(everkernel_model_load, c.runtime, "no such model", nullptr, &model),
              ::testing::StartsWith("2 "));
  EverkernelBuffer* buffer = nullptr;
  EverkernelView view{};
  EXPECT_THAT(failure_of(everkernel_runtime_allocate, c.runtime, SIZE_MAX, 0, &buffer, &view),
              ::testing::StartsWith("4 "));
  EXPECT_TRUE(model == nullptr && buffer == nullptr);
}

TEST(CApiBoundary, StructsOfOlderAndNewerProgramsWork) {
  struct {
    EverkernelRuntimeOptions known;
    std::int64_t later;
  } options{{.size = 0, .device = EVERKERNEL_DEVICE_CPU, .sms = -1}, 0};
  EverkernelRuntime* runtime = nullptr;
  EXPECT_THAT(failure_of(everkernel_runtime_create, &options.known, &runtime),
              HasSubstr("Set it to the struct's sizeof"));

  CClient c;
  options.known.size = offsetof(EverkernelRuntimeOptions, sms);  // So the impossible `sms` is not read.
  c.make<EverkernelRuntime>(everkernel_runtime_create, &options.known);
  options.known = {.size = sizeof(options), .device = EVERKERNEL_DEVICE_CPU};
  c.make<EverkernelRuntime>(everkernel_runtime_create, &options.known);
  options.later = 1;
  EXPECT_THAT(failure_of(everkernel_runtime_create, &options.known, &runtime), HasSubstr("sets a field that"));

  EverkernelDeviceInfo info{.size = offsetof(EverkernelDeviceInfo, architecture), .architecture = -5};
  succeed(everkernel_runtime_device, c.runtime, &info);
  EXPECT_EQ(info.sms, 3);
  EXPECT_EQ(info.architecture, -5);
}

}  // namespace
}  // namespace everkernel::test
