"""Read which axes a node operates on."""

from string import ascii_letters

from kinbase.graph import Graph, Node, Shapes
from kinbase.graph.formats.onnx_operators import REDUCTION_OPERATORS

RESHAPING_OPERATORS = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
# The default of the attribute `axis`, for the operators that have it.
DEFAULT_AXES = {
    **dict.fromkeys(("Concat", "Gather"), 0),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax"), -1),
}
# The index of the input that lists the axes, for the operators that have one.
AXES_INPUT_INDICES = {"CumSum": 1, "Slice": 3, **dict.fromkeys(REDUCTION_OPERATORS, 1)}


def get_axes(graph: Graph, node: Node, rank: int) -> list[int]:
    """Return the non-negative axes of an operator in `DEFAULT_AXES` or `AXES_INPUT_INDICES`."""
    if node.op_type in DEFAULT_AXES:
        return [node.attributes.get("axis", DEFAULT_AXES[node.op_type]) % rank]
    index = AXES_INPUT_INDICES[node.op_type]
    axes = graph.weights.get(node.inputs[index]) if index < len(node.inputs) else None
    if axes is not None and axes.size:
        return [axis % rank for axis in axes.ravel().tolist()]
    if node.op_type == "Slice":
        return list(range(graph.weights[node.inputs[1]].size))
    return [] if node.attributes.get("noop_with_empty_axes") else list(range(rank))


def get_permutation(node: Node, rank: int) -> list[int]:
    """Return the `perm` of a Transpose."""
    return list(node.attributes.get("perm") or reversed(range(rank)))


def parse_einsum(node: Node, shapes: Shapes) -> tuple[list[str], str]:
    """Return the subscripts of each input and of the output, with one letter for each axis."""
    equation = node.attributes["equation"].replace(" ", "")
    left_side, has_output, output_term = equation.partition("->")
    if not has_output:
        single_letters = [letter for letter in ascii_letters if left_side.count(letter) == 1]
        output_term = "..." + "".join(sorted(single_letters))
    unused_letters = "".join(letter for letter in ascii_letters if letter not in equation)

    def expand_ellipsis(term: str, name: str) -> str:
        axis_count = len(shapes[name]) - len(term.replace("...", ""))
        return term.replace("...", unused_letters[:axis_count][::-1])

    input_terms = list(map(expand_ellipsis, left_side.split(","), node.inputs))
    return input_terms, expand_ellipsis(output_term, node.output)
