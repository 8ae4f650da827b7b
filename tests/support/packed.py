"""Quantized checkpoints, written by the compressed-tensors library wherever it has the format."""

import json

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file, save_model

from support.models import edit_json, write_model


def edit_torch(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _pack_layers(folder, pack, settings):
    """Replace each projection of the decoder by the parts that `pack` makes of it."""

    def change(tensors):
        for name in [n for n in tensors if n.endswith("proj.weight") and "vision" not in n]:
            parts = pack(tensors.pop(name).float())
            tensors |= {name.removesuffix("weight") + p: t.contiguous() for p, t in parts.items()}

    torch.manual_seed(0)
    edit_torch(folder, change)
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


def write_fp8(folder, family="llama3", block=(32, 64), scale="weight_scale_inv", **settings):
    """`block` may also be "channel", or None for one scale a tensor, with static activations."""

    def pack(weight):
        outputs, inputs = weight.shape
        height, width = {None: weight.shape, "channel": (1, inputs)}.get(block, block)
        scales = torch.rand(-(-outputs // height), -(-inputs // width)) + 1
        scales *= weight.abs().max() / 448
        each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:outputs, :inputs]
        parts = {"weight": (weight / each).to(torch.float8_e4m3fn), scale: scales}
        if block is None:
            parts |= {scale: scales[0, 0].bfloat16(), "activation_scale": torch.tensor(0.5)}
        return parts

    usual = {"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static"}
    size = {} if block == "channel" else {"weight_block_size": block}
    return _pack_layers(write_model(folder, family), pack, usual | size | settings)


def write_awq(folder, family="llama3", group_size=32):
    """Random codes and zero points: every word is a valid one."""

    def pack(weight):
        outputs, inputs = weight.shape
        groups = inputs // group_size if group_size > 0 else 1
        return {
            "qweight": torch.randint(-(2**31), 2**31, (inputs, outputs // 8), dtype=torch.int32),
            "qzeros": torch.randint(-(2**31), 2**31, (groups, outputs // 8), dtype=torch.int32),
            "scales": ((torch.rand(groups, outputs) + 1) * weight.std() / 10).half(),
        }

    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    return _pack_layers(write_model(folder, family), pack, settings)


def group(form, *targets, **weights):
    return {"targets": list(targets or ["Linear"]), "format": form, "weights": weights}


def write_compressed(folder, *groups, family="llama2", ignore=("lm_head",), **more):
    """Returns the library's own reading of the layers that it has compressed."""
    model = transformers.AutoModelForCausalLM.from_pretrained(write_model(folder, family))
    named = {f"group_{number}": each for number, each in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, ignore=list(ignore), **more)
    apply_quantization_config(model, config, show_progress=False)
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    torch.manual_seed(0)
    for layer in layers.values():
        low, high = (
            end * (1 + torch.rand(layer.weight_scale.shape)) for end in layer.weight.data.aminmax()
        )
        scale, zero = calculate_qparams(low, high, layer.quantization_scheme.weights)
        layer.weight_scale.data.copy_(scale)
        layer.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_model(model, str(folder / "model.safetensors"), {"format": "pt"})
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.data for name, layer in layers.items()}


def edit_settings(folder, change):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    change(settings)
    edit_json(folder / "config.json", quantization_config=settings)
