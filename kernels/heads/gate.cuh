// Multiplies attention's output by the sigmoid of its gates. A thread takes two neighbours at a time.
#pragma once

#include <everkernel/hand_off.cuh>

#include <kernels/heads/arguments.hpp>

namespace everkernel::detail {

template <class Number>
struct GateHeads {
  using Arguments = GateArguments;

  static __device__ void run(const Arguments& on, StreamingTile& tile) {
    const unsigned pairs = on.rows.size() * on.queries / 2;
#pragma unroll 1
    for (unsigned pair = tile.index * kStreamingThreads + tile.thread; pair < pairs;
         pair += tile.count * kStreamingThreads) {
      const unsigned row = 2 * pair / on.queries;
      Number* output = on.output.template as<Number>() + 2 * pair;
      if (on.rows[row].position < 0) {
        if (on.hands_off) hand_pair(output, Number(0.0F), Number(0.0F), true);
        continue;
      }
      const int gate = on.gate_of(row, 2 * pair % on.queries);
      float gates[2];
      receive(gates, on.qkv, {gate, gate + 1}, tile);
      std::uint32_t word = 0;
      tile.wait_until([&] {
        poll(word, on.attended.data() + pair);
        return ((word & 0xFFFF) != 0 && word >> 16 != 0) || !on.attended.polled();
      });
      const auto gated = [&](int half) {
        Number attended;
        attended.bits = word >> 16 * half;
        return Number(__fdividef(static_cast<float>(attended), 1 + __expf(-gates[half])));
      };
      hand_pair(output, gated(0), gated(1), on.hands_off);
    }
  }
};

}  // namespace everkernel::detail
