"""A function of tensors, run as one compiled graph, and on CUDA replayed as one CUDA graph.

The function may read and change other tensors in place, such as weights, and may differentiate. It
must draw nothing at random, and read no tensor's value on the host.
"""

import gc
import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

log = logging.getLogger(__name__)
T = TypeVar("T")
Flat = Callable[..., Sequence[Tensor]]
_OPTIONS: dict[str, Any] = {"size_asserts": False}  # Hundreds of them would run in every call.
WARM_UP_CALLS = 3  # Libraries tune and allocate on their first calls, which cannot be captured.


class Graphs:
    """One graph for each set of shapes, and of arguments that are not tensors."""

    def __init__(self) -> None:
        self._made: dict[Hashable, _Graph] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Graphs, ()  # A graph is tied to its owner's tensors, so a copy starts empty.

    def run(self, function: Callable[..., T], *arguments: Any, key: Hashable = None) -> T:
        """`key` is any other value that the function branches on."""
        leaves = tree_leaves(arguments)
        tensors = [x.contiguous() for x in leaves if isinstance(x, Tensor)]
        key = key, *((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves)
        if key not in self._made:
            self._made[key] = _Graph(function, arguments, tensors[0].is_cuda)
        graph = self._made[key]
        flat = graph.call(*tensors)
        return tree_unflatten(flat, graph.results)


class _Graph:
    """Wraps a function to take and return flat tensors, and compiles it on its first call."""

    results: Any  # the nesting of the function's results

    def __init__(self, function: Callable[..., Any], arguments: Any, on_cuda: bool) -> None:
        leaves, self._layout = tree_flatten(arguments)
        self._leaves = [Tensor if isinstance(x, Tensor) else x for x in leaves]
        self._function, self._fastest = function, self._compile
        self.call: Flat = _Replayed(self._call) if on_cuda else self._call

    def _call(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self._fastest(*tensors)

    def _plain(self, *tensors: Tensor) -> Sequence[Tensor]:
        rest = iter(tensors)
        leaves = [next(rest) if x is Tensor else x for x in self._leaves]
        flat, self.results = tree_flatten(self._function(*tree_unflatten(leaves, self._layout)))
        return flat

    def _compile(self, *tensors: Tensor) -> Sequence[Tensor]:
        try:
            from torch._inductor.cpp_builder import get_cpp_compiler
            from torch.fx.experimental.proxy_tensor import make_fx

            if tensors[0].is_cpu:
                get_cpp_compiler()  # Torch would find out only after a minute's work.
            log.info("Compiling a graph. Unless it is cached, that takes a minute or more.")
            # Dynamo would cut the graph at each backward pass, so trace on fake tensors first.
            trace = make_fx(lambda *x: self._plain(*x), None, "fake", _allow_non_fake_inputs=True)
            with _RestoreGradients():
                traced = trace(*tensors)
            graph = torch.compile(traced, fullgraph=True, dynamic=False, options=_OPTIONS)
            self._fastest = torch.no_grad()(graph)
            return self._fastest(*tensors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # Nothing has changed yet. If the function itself is at fault, it raises again below.
            cause = getattr(error, "inner_exception", error)
            _give_notice(f"{type(cause).__name__}: {cause}".splitlines()[0][:200])
        self._fastest = self._plain
        return self._plain(*tensors)


class _RestoreGradients(TorchFunctionMode):
    """On exit, restores `.grad` of each parameter used. Tracing can leave fake tensors there."""

    def __init__(self) -> None:
        super().__init__()
        self._before: dict[Tensor, Tensor | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and x.is_leaf and x.requires_grad:
                self._before.setdefault(x, x.grad)
        return func(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for parameter, gradient in self._before.items():
            parameter.grad = gradient


@cache
def _give_notice(cause: str) -> None:
    log.warning(
        "torch.compile failed, so this goes on more slowly without it. Install a C++ compiler "
        "(and Triton, for CUDA), or set compile=false. %s",
        cause,
    )


class _Replayed:
    """Runs the first few calls as usual, and then replays them as a captured CUDA graph."""

    def __init__(self, function: Flat) -> None:
        self._function, self._calls = function, 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        self._calls += 1
        with torch.cuda.device(tensors[0].device):
            if self._calls <= WARM_UP_CALLS:
                return self._function(*tensors)
            if self._graph is None:
                self._inputs, graph = [x.clone() for x in tensors], torch.cuda.CUDAGraph()
                gc.collect()  # Freeing an old graph during the capture would abort it.
                # Other threads may use CUDA meanwhile, and torch's default capture stream is
                # tied to one device.
                stream = torch.cuda.Stream()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._outputs = self._function(*self._inputs)
                self._graph = graph
            torch._foreach_copy_(self._inputs, tensors)
            self._graph.replay()
            return [x.clone() for x in self._outputs]  # The next replay overwrites them.
