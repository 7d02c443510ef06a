// The built-in families. They use only the public interface, as a user's does.
#pragma once

#include <everkernel/family.hpp>

namespace everkernel::detail {

Family llama_family();
Family mistral_family();
Family qwen2_family();
Family qwen3_family();
Family gemma3_text_family();
Family gemma3_family();
Family gpt2_family();

}  // namespace everkernel::detail
