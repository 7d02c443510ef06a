"""Writes one small model in each quantised format, packed by the code of the format's makers.

    python quantizers.py FOLDER

FOLDER/<case> is the quantised checkpoint, and FOLDER/<case>-dense has the weights that the makers' code reads back from
it. A case is left out if its makers' package is missing. This runs in a process of its own because the packages are
installed without their dependencies, and must not be seen by the other tests' transformers.
"""

import copy
import importlib.util
import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from random_llama import random_model
from safetensors.torch import save_file
from transformers import LlamaConfig

PACKAGES = os.environ.get("EVERKERNEL_QUANTIZERS", str(Path(__file__).parents[2] / "build/quantizers"))


def enter(*packages):
    """Makes packages' modules importable without running their __init__, which wants a GPU or another transformers."""
    for name in packages:
        sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))


def group_index(columns, size, shuffled):
    """Modules that read the same input get the same order, as they do from GPTQ."""
    order = torch.randperm(columns, generator=torch.Generator().manual_seed(0)) if shuffled else torch.arange(columns)
    return (order // (size if size > 0 else columns)).int()


def ranges(weight, groups):
    """Scales and zeros, as [rows][groups]."""
    parts = [weight[:, groups == group].float() for group in range(groups.max() + 1)]
    low, high = (torch.stack([extreme(part, 1) for part in parts], 1) for extreme in (torch.amin, torch.amax))
    # With room to spare, since two of the packers do not clamp.
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / 13).half()
    return scales, (-low.clamp(max=0) / scales).round() + 1


def read_back(layer):
    """The weights that a quantised layer without a bias multiplies by."""
    layer.bias = None
    return layer(torch.eye(layer.g_idx.numel(), dtype=torch.float16)).T


def awq(linear, size):
    enter("awq", "awq.modules", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros = ranges(linear.weight, group_index(linear.in_features, size, False))
    layer = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}
    return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, size).T, config


def auto_gptq(linear, size, shuffled):
    enter("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    groups = group_index(linear.in_features, size, shuffled)
    layer = QuantLinear(4, size, linear.in_features, linear.out_features, bias=True)
    layer.pack(linear, *ranges(linear.weight, groups), groups)
    tensors = layer.state_dict()
    return tensors, read_back(layer), {"quant_method": "gptq", "bits": 4, "group_size": size, "desc_act": shuffled}


def gptqmodel(linear, size, shuffled, version):
    enter("gptqmodel", "gptqmodel.models")
    sys.modules["gptqmodel"].DEBUG_ON = False
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    groups = group_index(linear.in_features, size, shuffled)
    scales, zeros = ranges(linear.weight, groups)
    zeros[::5] = 0  # What the first version cannot store without a borrow.
    layer = TorchLinear(4, size, False, shuffled, linear.in_features, linear.out_features, bias=linear.bias is not None)
    layer.pack_original(linear, scales, zeros, groups)
    layer.post_init()
    weight = layer.dequantize_weight().T
    config = QuantizeConfig(
        bits=4, group_size=size, sym=False, desc_act=shuffled, format=version, offload_to_disk=False
    )
    config.meta_set_versionable("quantizer", ["gptqmodel:7.7.0"])
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, config)
    return layer.state_dict(), weight, config.to_dict()


def compressed_tensors(linear, shuffled=False, activations=None, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=activations)
    layout = "float-quantized" if scheme.weights.type == "float" else "pack-quantized"
    weight = linear.weight.data
    rows, columns = weight.shape
    down, across = weights.get("block_structure", (1, weights.get("group_size", columns)))
    down = rows if weights["strategy"] == "tensor" else down
    blocks = torch.nn.functional.pad(weight, (0, -columns % across, 0, -rows % down))
    blocks = blocks.view(-1, down, blocks.shape[1] // across, across)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
    if weights["strategy"] == "tensor":
        scale, zero = scale.view(1), zero.view(1)

    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress({**linear.state_dict(), "weight_scale": scale, "weight_zero_point": zero}, scheme)
    weight = compressor.decompress(tensors, scheme)["weight"]
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    config = config.model_dump()
    if activations:
        tensors["input_scale"] = torch.tensor([0.01])
    if shuffled:
        # Its current release no longer writes this, so the columns are shuffled after the fact.
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
        codes = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)
        tensors |= {"weight_packed": pack_to_int32(codes[:, order], 4), "weight_g_idx": (order // across).int()}
        weight = weight[:, order]
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return tensors, weight, config


def compressed_mixed(linear):
    """INT4 for the attention, which has biases, and FP8 for the rest."""
    kinds = {
        "int4": {"num_bits": 4, "strategy": "group", "group_size": 32},
        "fp8": {"type": "float", "strategy": "channel"},
    }
    tensors, weight, config = compressed_tensors(linear, **kinds["fp8" if linear.bias is None else "int4"])
    groups = {name: {"weights": weights} for name, weights in kinds.items()}
    return tensors, weight, config | {"format": "mixed-precision", "config_groups": groups}


def compressed_nvfp4(linear):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, layout = preset_name_to_scheme("NVFP4", ["Linear"]), "nvfp4-pack-quantized"
    weight = linear.weight.data.float()
    blocks = weight.unflatten(1, (-1, 16))
    overall = generate_gparam(weight.min(), weight.max())
    scale, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights, overall)
    scales = {"weight_scale": scale, "weight_global_scale": overall, "input_global_scale": torch.tensor([9.0])}
    tensors = BaseCompressor.get_value_from_registry(layout).compress(linear.state_dict() | scales, scheme)
    # Its `decompress` does the same in bf16.
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
    weight = dequantize(codes, tensors["weight_scale"].float(), args=scheme.weights, global_scale=overall)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    return tensors, weight, json.loads(json.dumps(config.model_dump(), default=str))


def modelopt_mixed(linear):
    """FP8 for the attention, which has biases, and NVFP4 for the rest."""
    inner = ("export", "opt", "quantization", "quantization.backends", "quantization.qtensor")
    enter("modelopt.torch", *(f"modelopt.torch.{name}" for name in inner))
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor.fp8_tensor import FP8QTensor
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    weight = linear.weight.data.float()
    tensors = linear.state_dict() | {"input_scale": torch.tensor(0.01)}
    if linear.bias is None:
        packed, scale, overall = NVFP4QTensor.quantize(weight, 16)
        tensors["weight_scale_2"] = overall
        weight = packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
    else:
        packed, scale = FP8QTensor.quantize(weight)
        weight = packed.dequantize(scale=scale)
    layers = {"attention": {"quant_algo": "FP8"}, "rest": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    config = convert_hf_quant_config_format({"quantization": settings})
    return tensors | {"weight": packed._quantized_data, "weight_scale": scale}, weight, config


def transformers_fp8(linear, **settings):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    # It leaves a matrix alone that is no whole number of blocks.
    tensors = linear.state_dict() | Fp8Quantize(owner).convert({"weight": linear.weight.data})
    weight = tensors["weight"]
    if "weight_scale_inv" in tensors:
        weight = Fp8Dequantize(owner)._dequantize_one(weight, tensors["weight_scale_inv"], torch.float32)
    return tensors, weight, owner.quantization_config.to_dict()


def int4(**weights):
    return "compressed_tensors", partial(compressed_tensors, num_bits=4, **weights)


def fp8(**weights):
    return "compressed_tensors", partial(compressed_tensors, num_bits=8, type="float", **weights)


# The makers' package, and what quantises one module.
CASES = {
    "awq_128": ("awq", partial(awq, size=128)),
    "awq_32_with_head": ("awq", partial(awq, size=32)),
    "auto_gptq_channel": ("auto_gptq", partial(auto_gptq, size=-1, shuffled=False)),
    "auto_gptq_ordered": ("auto_gptq", partial(auto_gptq, size=64, shuffled=True)),
    "gptqmodel_v1": ("gptqmodel", partial(gptqmodel, size=128, shuffled=False, version="gptq")),
    "gptqmodel_v2_ordered_with_head": ("gptqmodel", partial(gptqmodel, size=32, shuffled=True, version="gptq_v2")),
    "compressed_int4_symmetric": int4(strategy="group", group_size=128),
    "compressed_int4_asymmetric_ordered": int4(strategy="group", group_size=64, symmetric=False, shuffled=True),
    "compressed_int4_asymmetric_channel": int4(strategy="channel", symmetric=False),
    "compressed_int4_asymmetric_tensor": int4(strategy="tensor", symmetric=False),
    "compressed_mixed": ("compressed_tensors", compressed_mixed),
    "compressed_fp8_tensor": fp8(strategy="tensor", activations={"type": "float", "strategy": "tensor"}),
    "compressed_fp8_channel_with_head": fp8(strategy="channel"),
    "compressed_fp8_block": fp8(strategy="block", block_structure=[128, 128]),
    "compressed_nvfp4": ("compressed_tensors", compressed_nvfp4),
    "transformers_fp8_block": ("transformers", transformers_fp8),
    "transformers_fp8_exponents": ("transformers", partial(transformers_fp8, scale_fmt="ue8m0")),
    "transformers_fp8_tensor": ("transformers", partial(transformers_fp8, weight_block_size=None)),
    "modelopt_mixed_with_head": ("modelopt", modelopt_mixed),
}


def save(folder, original, quantize, with_head):
    model = copy.deepcopy(original)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and (with_head or name != "lm_head"):
            stored, weight, settings = quantize(module)
            del tensors[name + ".weight"]
            tensors |= {f"{name}.{part}": tensor.contiguous().clone() for part, tensor in stored.items()}
            module.weight.copy_(weight)
    model.save_pretrained(f"{folder}-dense")
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": settings}))


def main(root):
    # AWQ's packer would move some of its tensors to a GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.path.append(PACKAGES)
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # GPTQModel would compile its reader.
    torch.set_grad_enabled(False)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "attention_bias": True}
    config = LlamaConfig(hidden_size=256, intermediate_size=384, num_hidden_layers=1, vocab_size=96, **heads)
    model = random_model(config, torch.float16)
    for name, (package, quantize) in CASES.items():
        if package in sys.modules or importlib.util.find_spec(package):
            save(root / name, model, quantize, name.endswith("with_head"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
