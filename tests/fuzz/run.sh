#!/usr/bin/env bash
# Builds the libFuzzer targets into build/fuzz, and runs each from its seeds: tests/fuzz/run.sh [libFuzzer's options]
# By default the runs are short and the same every time. For a long search: -runs=-1 -seed=0 -max_total_time=600
set -euo pipefail
cd "$(dirname "$0")/../.."
out=build/fuzz
targets=(safetensors index config)
mkdir -p $out

# The readers need neither CUDA nor the rest of the library, and compile fastest as one file.
readers=(device/task.cpp jit/os/mapped_file.cpp kernels/built_in.cpp
  kernels/{attention,clear,delta,embedding,experts,gemm,heads,norm,scale}/*.cpp
  runtime/checkpoint/{files,quantization_config,safetensors,setting,stored_matrix}.cpp runtime/step/*.cpp
  runtime/model/{config,declare}.cpp runtime/model/{blocks,families}/*.cpp)
printf '#include "%s"\n' "${readers[@]}" >$out/readers.cpp

compile=("${FUZZ_CXX:-clang++-14}" -std=c++20 -O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -I.
  "-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all)
for folder in device/include kernels/*/include runtime/include; do compile+=("-I$folder"); done
"${compile[@]}" -c $out/readers.cpp -o $out/readers.o &
for target in "${targets[@]}"; do "${compile[@]}" -c "tests/fuzz/$target.cpp" -o "$out/$target.o"; done
wait $!

# AddressSanitizer 14 cannot start under the wider address randomisation of newer kernels.
fixed_addresses=(setarch --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()
# The fuzzer learns from compared addresses. The environment's size moves those on the stack, and rereading the corpus
# once a second those on the heap.
repeatably=("${fixed_addresses[@]}" env -i PATH=/usr/bin:/bin)
for target in "${targets[@]}"; do
  "${compile[@]}" "$out/$target.o" $out/readers.o -lfmt -o "$out/$target"
  rm -rf "$out/$target-corpus"
  mkdir "$out/$target-corpus"
  if ! "${repeatably[@]}" "$out/$target" -seed=1 -reload=0 -runs=20000 -max_len=2048 -timeout=20 \
    -artifact_prefix=$out/ "$@" "$out/$target-corpus" "tests/fuzz/seeds/$target" 2>"$out/$target.log"; then
    tail -n 60 "$out/$target.log"
    exit 1
  fi
  echo "$target: $(grep DONE "$out/$target.log")"
done
