// Continues a prompt of token ids: decode_cpp FOLDER|PRESET ID...
#include <everkernel/decoder.hpp>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "Usage: decode_cpp FOLDER|PRESET ID...\n";
    return 2;
  }
  std::vector<std::int32_t> prompt;
  for (int i = 2; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  const everkernel::Runtime runtime;  // The GPU if there is one.
  const auto model = everkernel::Model::load(runtime, argv[1]);
  everkernel::Decoder decoder(model);
  for (const auto& token : decoder.generate(prompt, {.max_tokens = 16, .temperature = 0.7F, .seed = 1})) {
    std::cout << token.id << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
