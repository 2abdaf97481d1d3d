"""Tensors of every kind, and an exact comparison."""

import warnings

import torch

DTYPES = [
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32),
    *(torch.int64, torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2),
]


class Tagged(torch.Tensor):
    pass


def every_kind(device="cpu"):
    grid = torch.arange(24.0, device=device).reshape(4, 6)
    waves = torch.complex(grid, -grid)
    labelled = grid.clone()
    labelled.label = "kept"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls compressed layouts a beta
        compressed = {"csr": grid.to_sparse_csr(), "bsc": grid.to_sparse_bsc((2, 2))}
    return {
        **{str(dtype): grid.to(dtype) for dtype in DTYPES},
        **compressed,
        "0-dim": grid[1, 2],
        "empty": grid[:0],
        "transposed": grid.T,
        "strided": grid[1:, ::2],
        "expanded": grid[:1].expand(3, 6),
        "channels last": grid.reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "large and strided": torch.arange(200_000, device=device)[::2],
        "conjugate": waves.conj(),
        "negated": waves.conj().imag,
        "with history": grid.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(grid.clone()),
        "frozen parameter": torch.nn.Parameter(grid.clone(), requires_grad=False),
        "subclass": grid.clone().as_subclass(Tagged),
        "attribute": labelled,
        "coo": grid.to_sparse(),
        "coo with grad": grid.to_sparse().requires_grad_(),
        "uncoalesced": torch.sparse_coo_tensor(
            [[1, 1]], [2.0, 3.0], (3,), check_invariants=True
        ).to(device),
    }


def facts(tensor):
    data = tensor.detach().to_dense().cpu()
    values = data.to(torch.complex128).resolve_conj().tolist()
    return (
        type(tensor),
        tensor.dtype,
        tensor.layout,
        tensor.shape,
        tensor.requires_grad,
        vars(tensor),
        values,
    )


def assert_same(received, sent):
    assert facts(received) == facts(sent)
    assert received.grad_fn is None
