"""Unmodified models for the benchmark of memory against ranks. Each is small enough to run here, or of a real size."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

VOCABULARY = 512


class Case(NamedTuple):
    model: nn.Module
    inputs: dict[str, Any]
    dim: Any
    """For `shardwise.split`."""
    output: Callable[[Any], Tensor] = lambda result: result
    reads_buffers: bool = False
    """Whether sizes follow from the values of buffers, which a plan must then have."""

    def loss(self, inputs: dict[str, Any]) -> Tensor:
        return self.output(self.model(**inputs)).square().mean()


def _ids(tokens: int) -> Tensor:
    return torch.randint(3, VOCABULARY, (1, tokens))


def sfno(real: bool) -> Case:
    """73 fields of 721 x 1440; 8 layers of 384 channels"""
    from torch_harmonics.examples.models import SphericalFourierNeuralOperator

    shape, fields, width, depth = ((721, 1440), 73, 384, 8) if real else ((181, 360), 8, 64, 3)
    with torch.device("cpu"):  # its transforms' tables are computed
        model = SphericalFourierNeuralOperator(
            shape, in_chans=fields, out_chans=fields, embed_dim=width, num_layers=depth
        )
    return Case(model, {"x": torch.randn(1, fields, *shape)}, 2)


def fno(real: bool) -> Case:
    """20 fields of 720 x 1440; 4 layers of 64 channels, 32 modes"""
    from physicsnemo.models.fno import FNO

    shape, fields, width, modes = ((720, 1440), 20, 64, 32) if real else ((180, 360), 4, 32, 12)
    model = FNO(fields, fields, dimension=2, latent_channels=width, num_fno_modes=modes)
    return Case(model, {"x": torch.randn(1, fields, *shape)}, 2)


def afno(real: bool) -> Case:
    """20 fields of 720 x 1440; 12 layers of 768 channels, patches of 8"""
    from physicsnemo.models.afno import AFNO

    shape, fields, width, depth, patch = ([720, 1440], 20, 768, 12, 8) if real else ([180, 360], 4, 128, 3, 3)
    with torch.device("cpu"):  # it reads its rates of dropout from a tensor
        model = AFNO(shape, fields, fields, [patch, patch], width, depth, num_blocks=8)
    return Case(model, {"x": torch.randn(1, fields, *shape)}, 2)


def _grid_edges(side: int) -> Tensor:
    """Each node of a triangulated torus has an edge from its six neighbours."""
    node = torch.arange(side * side)
    steps = torch.tensor([-side - 1, -side, -1, 1, side, side + 1])
    return torch.stack([((node[:, None] + steps) % len(node)).flatten(), node[:, None].expand(-1, 6).flatten()])


def _graph_network(name: str, real: bool) -> Case:
    from torch_geometric.nn import models

    side, width = (2048, 128) if real else (192, 32)
    model = getattr(models, name)(16, width, 3, 4)
    return Case(model, {"x": torch.randn(side * side, 16), "edge_index": _grid_edges(side)}, 0)


def gcn(real: bool) -> Case:
    """A mesh of 4 million nodes; 3 layers of 128"""
    return _graph_network("GCN", real)


def gat(real: bool) -> Case:
    """A mesh of 4 million nodes; 3 layers of 128"""
    return _graph_network("GAT", real)


def edge_cnn(real: bool) -> Case:
    """A mesh of 4 million nodes; 3 layers of 128"""
    return _graph_network("EdgeCNN", real)


def mesh_graph_net(real: bool) -> Case:
    """A mesh of 1 million nodes; 15 layers of 128"""
    from physicsnemo.models.meshgraphnet import MeshGraphNet
    from torch_geometric.data import Data

    side, width, depth = (1024, 128, 15) if real else (128, 32, 3)
    parts = "processor", "node_encoder", "edge_encoder", "node_decoder"
    model = MeshGraphNet(8, 4, 3, depth, **{f"hidden_dim_{part}": width for part in parts})
    nodes, edges = torch.randn(side * side, 8), torch.randn(6 * side * side, 4)
    graph = Data(edge_index=_grid_edges(side), num_nodes=side * side)
    return Case(model, {"node_features": nodes, "edge_features": edges, "graph": graph}, 0)


def _graph_cast_class() -> Any:
    """It insists on torch_sparse, which takes long to build, and which only its other kind of processor calls."""
    import_module("physicsnemo.nn.module.gnn_layers.utils")  # so that PyG has looked for the real one
    has_version = import_module("physicsnemo.core.version_check").check_version_spec

    def has_enough(name: str, *args: Any, **kwargs: Any) -> bool:
        return name == "torch_sparse" or has_version(name, *args, **kwargs)

    unused: Any = SimpleNamespace(SparseTensor=None)
    sys.modules["torch_sparse"] = unused
    with patch("physicsnemo.core.version_check.check_version_spec", has_enough):
        found = import_module("physicsnemo.models.graphcast").GraphCastNet
    del sys.modules["torch_sparse"]
    return found


def graph_cast(real: bool, checkpoints: bool = False) -> Case:
    """474 fields of 721 x 1440; a mesh of 40,962 nodes, 16 layers of 512"""
    small = {"mesh_level": 4, "input_res": (91, 180), "input_dim_grid_nodes": 20, "output_dim_grid_nodes": 10}
    with torch.device("cpu"):  # its graphs are computed
        model = _graph_cast_class()(**({} if real else small | {"processor_layers": 4, "hidden_dim": 128}))
    if checkpoints:
        model.set_checkpoint_encoder(True)
        model.set_checkpoint_processor(len(model.processor.processor_layers) // 2)
        model.set_checkpoint_decoder(True)
    return Case(model, {"grid_nfeat": torch.randn(1, model.input_dim_grid_nodes, *model.input_res)}, 2)


def graph_cast_with_checkpoints(real: bool) -> Case:
    """The same, with activation checkpointing"""
    return graph_cast(real, checkpoints=True)


def _graph_on_sphere(counts: dict[str, int], neighbours: dict[tuple[str, str], int]) -> Any:
    """Each set of nodes is a spiral from pole to pole, and each node has edges from its nearest sources."""
    from scipy.spatial import KDTree
    from torch_geometric.data import HeteroData

    graph, points = HeteroData(), {}
    for name, count in counts.items():
        lat, lon = torch.linspace(1, -1, count).asin(), torch.arange(count) * (3 - 5**0.5) % 2 * torch.pi
        points[name] = torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()], 1)
        graph[name].x = torch.stack([lat, lon], 1)
    for (source, target), count in neighbours.items():
        nearest = torch.from_numpy(KDTree(points[source]).query(points[target], count)[1]).flatten()
        own, edges = torch.arange(counts[target]).repeat_interleave(count), graph[source, "to", target]
        edges.edge_index, edges.offset = torch.stack([nearest, own]), points[source][nearest] - points[target][own]
    return graph


def anemoi(real: bool, checkpoints: bool = False) -> Case:
    """2 x 100 fields at 542,080 points; a mesh of 40,962 nodes, 16 layers of 1,024"""
    from anemoi.models.data_indices.collection import IndexCollection
    from anemoi.models.models import AnemoiModelEncProcDec
    from omegaconf import OmegaConf

    points, nodes, fields, width, depth = (542080, 40962, 100, 1024, 16) if real else (30000, 8400, 10, 128, 2)
    with torch.device("cpu"):
        edges = {("data", "hidden"): round(1.4 * points / nodes), ("hidden", "hidden"): 8, ("hidden", "data"): 3}
        graph = _graph_on_sphere({"data": points, "hidden": nodes}, edges)
        indices = IndexCollection(OmegaConf.create({}), {f"field{i}": i for i in range(fields)})

    def layer(name: str, **options: Any) -> dict[str, Any]:
        sizes = {"num_channels": width, "num_heads": 16, "mlp_hidden_ratio": 4, "trainable_size": 8}
        ways = {"graph_attention_backend": "pyg", "gradient_checkpointing": checkpoints, "layer_kernels": {}}
        return (
            {"_target_": f"anemoi.models.layers.{name}", "sub_graph_edge_attributes": ["offset"]}
            | sizes
            | ways
            | options
        )

    encoder = {"source_datasets": ["data"], "dataset_fusing_strategy": "not_supported"}
    decoder = {"target_datasets": ["data"], "target_node_features": ["encoded_data"]}
    config = {
        "model": {"hidden_nodes_name": "hidden", "latent_skip": True},
        "node_trainable_parameters": {"data": 8, "hidden": 8},
        "encoders": {"data": encoder | {"mapper": layer("mapper.GraphTransformerForwardMapper", num_chunks=4)}},
        "latent_aggregator": {"_target_": "anemoi.models.layers.aggregator.SumAggregator"},
        "processor": layer("processor.GraphTransformerProcessor", num_chunks=2, num_layers=depth),
        "decoders": {"data": decoder | {"mapper": layer("mapper.GraphTransformerBackwardMapper", num_chunks=4)}},
        "residual": {"_target_": "anemoi.models.layers.residual.SkipConnection"},
    }
    model = AnemoiModelEncProcDec(
        model_config=OmegaConf.create({"model": config}),
        data_indices={"data": indices},
        statistics={"data": {}},
        n_step_input=2,
        n_step_output=1,
        graph_data=graph,
    )
    inputs = {"x": {"data": torch.randn(1, 2, 1, points, fields)}}
    return Case(model, inputs, 3, lambda result: result["data"], reads_buffers=True)


def anemoi_with_checkpoints(real: bool) -> Case:
    """The same, with activation checkpointing"""
    return anemoi(real, checkpoints=True)


def _decoder(real: bool) -> dict[str, Any]:
    width, inner, depth, heads, shared = (4096, 14336, 32, 32, 8) if real else (128, 384, 2, 4, 2)
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": depth}
    return sizes | {
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
        "vocab_size": 32000 if real else VOCABULARY,
    }


def _logits(result: Any) -> Tensor:
    return result.logits


def mistral(real: bool) -> Case:
    """7B; 131,072 tokens, a window of 4,096"""
    from transformers import MistralConfig, MistralForCausalLM

    model = MistralForCausalLM(MistralConfig(sliding_window=4096 if real else 256, use_cache=False, **_decoder(real)))
    return Case(model, {"input_ids": _ids(131072 if real else 4096)}, 1, _logits)


def mixtral(real: bool) -> Case:
    """8x7B; 131,072 tokens"""
    from transformers import MixtralConfig, MixtralForCausalLM

    model = MixtralForCausalLM(MixtralConfig(use_cache=False, **_decoder(real)))
    return Case(model.bfloat16() if real else model, {"input_ids": _ids(131072 if real else 4096)}, 1, _logits)


def llava(real: bool) -> Case:
    """7B; 64 frames of 336 pixels among 65,536 tokens"""
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    frames, pixels, tokens, width, depth = (64, 336, 65536, 1024, 24) if real else (8, 224, 4096, 64, 3)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    vision = CLIPVisionConfig(image_size=pixels, patch_size=14, num_hidden_layers=depth, **sizes)
    text = LlamaConfig(use_cache=False, **_decoder(real))
    model = LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=text, image_token_index=2))
    with torch.device("cpu"):  # the model counts the images' places
        ids = _ids(tokens)
    ids[:, 5 : 5 + frames * (pixels // 14) ** 2] = 2
    inputs = {"input_ids": ids, "pixel_values": torch.randn(frames, 3, pixels, pixels)}
    return Case(model, inputs, {"input_ids": 1, "pixel_values": 0}, _logits)


def wan_vae(real: bool) -> Case:
    """17 frames of 720 x 1280, split by time"""
    from diffusers import AutoencoderKLWan

    model = AutoencoderKLWan() if real else AutoencoderKLWan(base_dim=16, num_res_blocks=1)
    video = torch.randn(1, 3, *((17, 720, 1280) if real else (5, 160, 160)))
    return Case(model, {"sample": video}, 2, lambda result: result.sample)


def _grid_of_pixels(level: int, **_: Any) -> Any:
    return SimpleNamespace(lon=torch.linspace(0, 360, 12 * 4**level))


def video_healda(real: bool) -> Case:
    """8 frames of 49,152 pixels, no observations; 32 layers of 1,536"""
    from physicsnemo.experimental.models.healda.obs_context import ObsContext
    from physicsnemo.experimental.models.healda.video_healda import VideoHealDA

    small = {"hidden_size": 128, "num_layers": 2, "num_heads": 4, "level_in": 4, "level_model": 3}
    small |= {"pixel_attn_n_q_heads": 32, "pixel_attn_head_dim": 4}
    # It asks earth2grid, which no registry has, for its pixels' longitudes. Any will do here.
    with patch("physicsnemo.nn.module.hpx.tokenizer.hpx_grid", _grid_of_pixels):
        model = VideoHealDA(drop_path=0.0, **({} if real else small))
    with torch.device("cpu"):
        none, starts = (
            torch.zeros(0, dtype=torch.int64),
            torch.zeros(8 * 12 * 4**model.level_model + 1, dtype=torch.int32),
        )
        context = ObsContext(torch.zeros(0), torch.zeros(0, 50), none, none, none, starts, 0)
    times = {"t": torch.rand(1), "second_of_day": torch.rand(1, 8), "day_of_year": torch.rand(1, 8)}
    for weight in model.parameters():  # the gates start at zero, which would hide most layers
        nn.init.normal_(weight, std=0.05)
    return Case(model, {"x": torch.randn(1, 2, 8, model.npix), **times, "obs_ctx": context}, 3)


def swin(real: bool) -> Case:
    """Base; 3,584 x 3,584 pixels"""
    from timm.models import SwinTransformer

    side, sizes = (3584, (128, (2, 2, 18, 2), (4, 8, 16, 32))) if real else (448, (32, (2, 2), (2, 4)))
    model = SwinTransformer(side, **dict(zip(("embed_dim", "depths", "num_heads"), sizes)), drop_path_rate=0.0)
    return Case(model, {"x": torch.randn(1, 3, side, side)}, 2)


def segformer(real: bool) -> Case:
    """B2; 4,096 x 4,096 pixels"""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    large = {"hidden_sizes": [64, 128, 320, 512], "depths": [3, 4, 6, 3], "decoder_hidden_size": 768}
    model = SegformerForSemanticSegmentation(SegformerConfig(**(large if real else {"depths": [1] * 4})))
    side = 4096 if real else 512
    return Case(model.eval(), {"pixel_values": torch.randn(1, 3, side, side)}, 2, _logits)


def t5(real: bool) -> Case:
    """The base encoder; 32,768 tokens"""
    from transformers import T5Config, T5EncoderModel

    width, depth, heads = (768, 12, 12) if real else (64, 2, 4)
    config = T5Config(d_model=width, d_kv=width // heads, d_ff=4 * width, num_layers=depth, num_heads=heads)
    return Case(T5EncoderModel(config).eval(), {"input_ids": _ids(32768 if real else 1024)}, 1, lambda found: found[0])


def hubert(real: bool) -> Case:
    """Base; 20 minutes of sound"""
    from transformers import HubertConfig, HubertModel

    small = {"hidden_size": 96, "num_hidden_layers": 2, "intermediate_size": 256, "conv_dim": [64] * 7}
    with torch.device("cpu"):
        model = HubertModel(HubertConfig(**({} if real else small)))
    sound = torch.randn(1, 16000 * (1200 if real else 30))
    return Case(model.eval(), {"input_values": sound}, 1, lambda found: found[0])


def flux(real: bool) -> Case:
    """12B; 4,096 x 4,096 pixels, which are 65,536 tokens"""
    from diffusers import FluxTransformer2DModel

    small = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    model, tokens = FluxTransformer2DModel(**({} if real else small)), 65536 if real else 3072
    inputs = {
        "hidden_states": torch.randn(1, tokens, 64),
        "encoder_hidden_states": torch.randn(1, 64, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.rand(1),
        "img_ids": torch.rand(tokens, 3),
        "txt_ids": torch.zeros(64, 3),
    }
    return Case(model, inputs, 1, lambda result: result.sample)


class Family(NamedTuple):
    libraries: str
    build: Callable[[bool], Case]
    """Its docstring says what the real size is."""


FAMILIES = {
    "SFNO": Family("torch_harmonics", sfno),
    "FNO": Family("physicsnemo", fno),
    "AFNO": Family("physicsnemo", afno),
    "GCN": Family("torch_geometric", gcn),
    "GAT": Family("torch_geometric", gat),
    "EdgeConv": Family("torch_geometric", edge_cnn),
    "MeshGraphNet": Family("physicsnemo torch_geometric torch_scatter", mesh_graph_net),
    "GraphCast": Family("physicsnemo sklearn torch_geometric torch_scatter", graph_cast),
    "GraphCast, checkpoints": Family("physicsnemo sklearn torch_geometric torch_scatter", graph_cast_with_checkpoints),
    "Anemoi": Family("anemoi torch_geometric", anemoi),
    "Anemoi, checkpoints": Family("anemoi torch_geometric", anemoi_with_checkpoints),
    "Mistral": Family("transformers", mistral),
    "Mixtral": Family("transformers", mixtral),
    "LLaVA": Family("transformers", llava),
    "Wan VAE": Family("diffusers", wan_vae),
    "VideoHealDA": Family("physicsnemo", video_healda),
    "Swin": Family("timm", swin),
    "SegFormer": Family("transformers", segformer),
    "T5": Family("transformers", t5),
    "HuBERT": Family("transformers", hubert),
    "Flux": Family("diffusers", flux),
}
