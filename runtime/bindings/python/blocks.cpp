// What a block is written with. everkernel._blocks lends these objects only for the call that they are given to.
#include "runtime/bindings/python/module.hpp"

namespace everkernel::detail {
namespace {

using family::Declarations;
using family::StepBuilder;

/// How to build one of the library's blocks.
struct NativeBuild {
  family::Build build;
};

void bind_declarations(nb::module_& module) {
  using family::MatrixShape;
  nb::class_<Declarations>(module, "Declarations")
      .def("shape", [](const Declarations& self) { return to_python(self.shape()); })
      .def("stack",
           [](Declarations& self, nb::handle members, nb::handle shape) {
             return to_python(self.stack(from_python<std::vector<family::Projection>>("projection", members),
                                         from_python<MatrixShape>("shape", shape)));
           })
      .def("stacked_tensor",
           [](Declarations& self, nb::handle tensor, nb::handle count, nb::handle shape, bool transposed,
              bool interleaved) {
             return to_python(self.stack(from_python<std::string>("tensor", tensor), from_python<int>("count", count),
                                         from_python<MatrixShape>("shape", shape), transposed, interleaved));
           })
      .def("table",
           [](Declarations& self, nb::handle name, nb::handle rows, nb::handle width) {
             return to_python(self.table(from_python<std::string>("module", name), from_python<int>("rows", rows),
                                         from_python<int>("width", width)));
           })
      .def("vector",
           [](Declarations& self, nb::handle parts) {
             return to_python(self.vector(from_python<std::vector<family::StoredVector>>("parts", parts)));
           })
      .def("constant",
           [](Declarations& self, nb::handle values) {
             return to_python(self.constant(from_python<std::vector<float>>("values", values)));
           })
      .def("norm",
           [](Declarations& self, nb::handle norm, nb::handle size) {
             return to_python(self.norm(from_python<family::Norm>("norm", norm), from_python<int>("size", size)));
           })
      .def("pages", [](Declarations& self,
                       nb::handle kv) { return to_python(self.pages(from_python<family::PagedKv>("pages", kv))); })
      .def("state", [](Declarations& self,
                       nb::handle size) { return to_python(self.state(from_python<std::size_t>("size", size))); })
      .def("attention_block",
           [](Declarations& self, nb::handle block) {
             return NativeBuild{from_python<family::AttentionBlock>("AttentionBlock", block)(self)};
           })
      .def("experts_block",
           [](Declarations& self, nb::handle block) {
             return NativeBuild{from_python<family::ExpertsBlock>("ExpertsBlock", block)(self)};
           })
      .def("feed_forward_block", [](Declarations& self, nb::handle block) {
        return NativeBuild{from_python<family::FeedForwardBlock>("FeedForwardBlock", block)(self)};
      });
}

void bind_step_builder(nb::module_& module) {
  using family::Value;
  nb::class_<StepBuilder>(module, "StepBuilder")
      .def("rows", &StepBuilder::rows)
      .def("type", [](const StepBuilder& self) { return to_python(self.type()); })
      .def("norm_epsilon", &StepBuilder::norm_epsilon)
      .def("linear",
           [](StepBuilder& self, nb::handle matrix, nb::handle input, nb::handle options) {
             return to_python(self.linear(from_python<family::Matrix>("matrix", matrix),
                                          from_python<Value>("input", input),
                                          from_python<family::LinearOptions>("the options", options)));
           })
      .def("attention",
           [](StepBuilder& self, nb::handle pages, nb::handle qkv, nb::handle options) {
             return to_python(self.attention(from_python<family::Pages>("pages", pages), from_python<Value>("qkv", qkv),
                                             from_python<family::AttentionOptions>("the options", options)));
           })
      .def(
          "norm",
          [](StepBuilder& self, nb::handle weights, nb::handle input, nb::handle given) {
            std::optional<Value> residual;
            if (!given.is_none()) residual = from_python<Value>("residual", given);
            return to_python(self.norm(from_python<family::NormWeights>("weights", weights),
                                       from_python<Value>("input", input), residual));
          },
          nb::arg("weights"), nb::arg("input"), nb::arg("residual").none())
      .def("embed",
           [](StepBuilder& self, nb::handle table, nb::handle scale, nb::handle fallback) {
             return to_python(self.embed(from_python<family::Matrix>("table", table),
                                         from_python<float>("scale", scale), from_python<int>("fallback", fallback)));
           })
      .def("add",
           [](StepBuilder& self, nb::handle operation) {
             return to_python(self.add(from_python<family::Operation>("the operation", operation)));
           })
      .def("keep",
           [](StepBuilder& self, nb::handle name, nb::handle value) {
             self.keep(from_python<std::string>("name", name), from_python<Value>("value", value));
           })
      .def("kept", [](const StepBuilder& self,
                      nb::handle name) { return to_python(self.kept(from_python<std::string>("name", name))); })
      .def("build", [](StepBuilder& self, const NativeBuild& block, nb::handle hidden) {
        return to_python(block.build(self, from_python<Value>("hidden", hidden)));
      });
}

}  // namespace

nb::object to_python(const family::Declarations& declarations) {
  return nb::cast(declarations, nb::rv_policy::reference);
}

nb::object to_python(const family::StepBuilder& builder) { return nb::cast(builder, nb::rv_policy::reference); }

nb::object to_python(const family::Block& block) {
  if (const auto* attention = block.target<family::AttentionBlock>()) {
    return nb::make_tuple("attention", to_python(*attention));
  }
  if (const auto* feed_forward = block.target<family::FeedForwardBlock>()) {
    return nb::make_tuple("feed_forward", to_python(*feed_forward));
  }
  throw std::logic_error("Python has no class for this kind of block.");
}

void bind_blocks(nb::module_& module) {
  const nb::class_<NativeBuild> build(module, "Build");
  bind_declarations(module);
  bind_step_builder(module);
}

}  // namespace everkernel::detail
