// The names that Python gives to the library's enumerators. Users pass and get the names, so the classes are private.
#include <everkernel/primitives/request.hpp>

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "runtime/bindings/described_type.hpp"
#include "runtime/bindings/python/module.hpp"

namespace everkernel::detail {
namespace {

template <class Enum>
void bind_enum(nb::module_& module, const char* name, std::initializer_list<std::pair<const char*, Enum>> values) {
  nb::enum_<Enum> bound(module, name);
  for (const auto& [text, value] : values) bound.value(text, value);
}

void bind_quantization(nb::module_& module) {
  nb::enum_<Quantization> bound(module, "_Quantization");
  const std::vector<std::string> names = quantization_names();
  for (std::size_t kind = 0; kind < names.size(); ++kind)
    bound.value(names[kind].c_str(), static_cast<Quantization>(kind));
}

void bind_primitive_enums(nb::module_& module) {
  bind_enum<ElementKind>(module, "_ElementKind",
                         {{"unsigned", ElementKind::unsigned_integer},
                          {"signed", ElementKind::signed_integer},
                          {"float", ElementKind::floating},
                          {"bf16", ElementKind::bf16},
                          {"other", ElementKind::other}});
  bind_enum<FunctorKind>(module, "_FunctorKind",
                         {{"usual", FunctorKind::usual},
                          {"minimum", FunctorKind::minimum},
                          {"maximum", FunctorKind::maximum},
                          {"even_bins", FunctorKind::even_bins},
                          {"users", FunctorKind::users}});
  bind_enum<Primitive>(module, "_Primitive",
                       {{"fill", Primitive::fill},
                        {"copy", Primitive::copy},
                        {"reduce", Primitive::reduce},
                        {"inclusive_scan", Primitive::inclusive_scan},
                        {"exclusive_scan", Primitive::exclusive_scan},
                        {"select", Primitive::select},
                        {"partition", Primitive::partition},
                        {"unique", Primitive::unique},
                        {"run_lengths", Primitive::run_lengths},
                        {"histogram", Primitive::histogram},
                        {"top_k", Primitive::top_k}});
}

}  // namespace

void bind_enums(nb::module_& module) {
  using family::NormKind;
  using sort::KeyKind;
  bind_enum<Device>(module, "_Device", {{"auto", Device::automatic}, {"gpu", Device::gpu}, {"cpu", Device::cpu}});
  bind_enum<Memory>(module, "_Memory", {{"device", Memory::device}, {"host", Memory::host}});
  bind_enum<Scope>(module, "_Scope", {{"block", Scope::block}, {"grid", Scope::grid}, {"streaming", Scope::streaming}});
  bind_enum<FieldRole>(module, "_FieldRole",
                       {{"value", FieldRole::value},
                        {"pointer", FieldRole::pointer},
                        {"in", FieldRole::in},
                        {"out", FieldRole::out},
                        {"in_out", FieldRole::in_out},
                        {"streamed", FieldRole::streamed},
                        {"constant", FieldRole::constant},
                        {"tile_count", FieldRole::tile_count},
                        {"handed", FieldRole::handed}});
  bind_enum<DataType>(module, "_DataType",
                      {{"bf16", DataType::bf16}, {"fp16", DataType::fp16}, {"fp32", DataType::fp32}});
  bind_quantization(module);
  bind_primitive_enums(module);
  bind_enum<Compression>(
      module, "_Compression",
      {{"auto", Compression::automatic}, {"off", Compression::off}, {"always", Compression::always}});
  bind_enum<Storage>(
      module, "_Storage",
      {{"plain", Storage::plain}, {"compressed", Storage::compressed}, {"kept_plain", Storage::kept_plain}});
  bind_enum<Activation>(module, "_Activation",
                        {{"none", Activation::none}, {"silu", Activation::silu}, {"gelu_tanh", Activation::gelu_tanh}});
  bind_enum<KvType>(module, "_KvType",
                    {{"same", KvType::same},
                     {"bf16", KvType::bf16},
                     {"fp16", KvType::fp16},
                     {"fp8", KvType::fp8},
                     {"int8", KvType::int8}});
  bind_enum<CacheLayers>(
      module, "_CacheLayers",
      {{"all", CacheLayers::all}, {"global", CacheLayers::global}, {"windowed", CacheLayers::windowed}});
  bind_enum<NormKind>(module, "_NormKind",
                      {{"rms", NormKind::rms}, {"rms_plus_one", NormKind::rms_plus_one}, {"layer", NormKind::layer}});
  bind_enum<RouterScore>(module, "_RouterScore",
                         {{"softmax", RouterScore::softmax}, {"sigmoid", RouterScore::sigmoid}});
  bind_enum<LockStep>(module, "_LockStep",
                      {{"off", LockStep::off}, {"tokens", LockStep::tokens}, {"logits", LockStep::logits}});
  bind_enum<Finish>(module, "_Finish",
                    {{"stop", Finish::stop},
                     {"length", Finish::length},
                     {"cancelled", Finish::cancelled},
                     {"failed", Finish::failed}});
  bind_enum<KeyKind>(module, "_KeyKind", {{"u", KeyKind::kUnsigned}, {"i", KeyKind::kSigned}, {"f", KeyKind::kFloat}});
}

}  // namespace everkernel::detail
