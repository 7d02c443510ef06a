# Writes OUTPUT, a source file that holds each of FILES as text under the name by which it is included.
set(entries "")
foreach(file IN LISTS FILES)
  file(READ ${file} text)
  string(REGEX REPLACE "^.*/include/" "" name ${file})
  string(APPEND entries "    {\"${name}\", R\"bundled(${text})bundled\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"jit/bundled_headers.hpp\"

namespace everkernel::detail {

constexpr BundledHeader kHeaders[] = {
${entries}};

std::span<const BundledHeader> bundled_headers() { return kHeaders; }

}  // namespace everkernel::detail
")
