#include "runtime/executor/variant_table.hpp"

#include <fmt/format.h>

namespace everkernel::detail {

std::optional<std::uint16_t> VariantTable::find(const TypeRecord& type) const {
  if (const auto found = by_address_.find(&type); found != by_address_.end()) return found->second;
  const auto found = by_identity_.find(type.definition.identity);
  if (found == by_identity_.end()) return std::nullopt;
  const TypeRecord& known = *keys_[found->second];
  if (*known.layout.type != *type.layout.type || known.definition.scope != type.definition.scope) {
    throw InvalidArgument(fmt::format("The task types {} and {} differ, but have the same identity.",
                                      known.definition.name, type.definition.name));
  }
  return found->second;
}

void VariantTable::set(const std::shared_ptr<const TypeRecord>& type, std::shared_ptr<const TypeRecord> code) {
  if (code->definition.scope != type->definition.scope) {
    throw InvalidArgument(fmt::format("Task type \"{}\": new code cannot change its scope.", type->definition.name));
  }
  auto source = std::make_shared<const TypeSource>(read_type_source(code->definition));
  if (const auto number = find(*type)) {
    variants_[*number] = {std::move(code), std::move(source)};
    return;
  }
  if (variants_.size() == kMaxVariants) {
    throw InvalidArgument(fmt::format("A Runtime holds at most {} task types.", kMaxVariants));
  }
  const auto number = static_cast<std::uint16_t>(variants_.size());
  variants_.push_back({std::move(code), std::move(source)});
  const auto names = std::make_shared<TaskNames>();
  names->add(*type);
  lone_names_.push_back(names);
  keys_.push_back(type);
  by_address_[type.get()] = number;
  if (!type->definition.identity.empty()) by_identity_[type->definition.identity] = number;
}

std::vector<std::string> VariantTable::full_names() const {
  std::vector<std::string> names;
  for (const Variant& variant : variants_) {
    const auto& definition = variant.type->definition;
    std::string& name = names.emplace_back(definition.name);
    if (!definition.parameters.empty()) name += fmt::format("<{}>", fmt::join(definition.parameters, ", "));
    for (const std::string_view ours : {"everkernel::detail::", "everkernel::"}) {
      for (std::size_t at = name.find(ours); at != std::string::npos; at = name.find(ours)) name.erase(at, ours.size());
    }
  }
  return names;
}

}  // namespace everkernel::detail
