"""The flags of MIOpenDriver's convolution and fusion drivers, and their values on one line."""

import re
from collections.abc import Sequence

from jaxconv.importers.imported import Unsupported
from jaxconv.spec import checks

type Table = dict[str, tuple[str, str]]  # Each long name, with its short one and its default.


def _per_axis(name: str, shorts: str, default: str) -> Table:
    return {f"{name}_{axis}": (short, default) for axis, short in zip("dhw", shorts, strict=True)}


def _ignored(**shorts: str) -> Table:
    """Returns flags that say how the driver runs, and not what it computes."""
    return {name: (short, "") for name, short in shorts.items()}


_SHARED: Table = {
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "spatial_dim": ("_", "2"),
    "group_count": ("g", "1"),
    "pad_mode": ("z", "default"),
    "pad_val": ("r", "0"),
    "in_layout": ("I", ""),
    "fil_layout": ("f", ""),
    "out_layout": ("O", ""),
    **_per_axis("in", "!HW", "32"),
    **_per_axis("fil", "@yx", "3"),
    **_per_axis("conv_stride", "#uv", "1"),
    **_per_axis("pad", "$pq", "0"),
    **_per_axis("dilation", "^lj", "1"),
    **_ignored(iter="i", verify="V", time="t", wall="w"),
}
# Any other value of these changes the result in a way that jaxconv cannot state.
_ONLY_AT_DEFAULT: Table = {
    "pad_val": ("r", "0"),
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "wei_cast_type": ("R", "-1"),
    "out_cast_type": ("T", "-1"),
    "in_data": ("d", ""),
    "weights": ("e", ""),
    "in_bias": ("a", ""),
    "dout_data": ("D", ""),
}
CONV: Table = {
    **_SHARED,
    **_ONLY_AT_DEFAULT,
    "batchsize": ("n", "100"),
    "forw": ("F", "0"),
    "bias": ("b", "0"),
    "mode": ("m", "conv"),
    "math_type": ("M", "-1"),
    **_per_axis("trans_output_pad", "%YX", "0"),
    **_ignored(verification_cache="C", search="s", printconv="P", dump_output="o", solution="S"),
    **_ignored(gpualloc="G", gpubuffer_check="~", init_output_nan="N", tuning_policy="&"),
    **_ignored(use_hip_graph="J"),
}
FUSION: Table = {
    **_SHARED,
    "batchsize": ("n", "32"),
    "in_d": ("!", "1"),
    "fusion_mode": ("JF", "0"),  # Older releases spell it -F.
    "activMode": ("m", "3"),
    "alpha": ("A", "1"),
    # No activation that jaxconv has reads beta or gamma.
    **_ignored(beta="B", gamma="G", bnMode="M", dot_graph="D"),
}


class Flags:
    """The value of each of a driver's flags, given a command's words."""

    def __init__(self, table: Table, words: Sequence[str]) -> None:
        names = {f"--{name}": name for name in table}
        names |= {f"-{short}": name for name, (shorts, _) in table.items() for short in shorts}
        self._values = {name: default for name, (_, default) in table.items()}
        for position in range(0, len(words), 2):
            flag = words[position]
            if flag not in names:
                raise ValueError(
                    f"MIOpenDriver has no flag {flag[:40]!r}; the nearest is "
                    f"{checks.nearest(flag, names, cutoff=0)}, and a space comes before a value."
                )
            if position + 1 == len(words):
                raise ValueError(f"{flag} has no value; add one.")
            self._values[names[flag]] = words[position + 1]
        for name, (_, default) in _ONLY_AT_DEFAULT.items():
            if self._values.get(name, default) != default:
                raise Unsupported(f"--{name} {self[name]}")

    def __getitem__(self, name: str) -> str:
        return self._values[name]

    def integer(self, name: str, least: int = 1, most: int | None = None) -> int:
        if not re.fullmatch(r"-?\d{1,18}", self[name], re.ASCII):
            raise ValueError(f"--{name} {self[name][:40]!r} is not an integer; pass one.")
        value = checks.integer(f"--{name}", int(self[name]), least=least)
        if most is not None and value > most:
            raise ValueError(f"--{name} {value} is too large; pass {least} to {most}.")
        return value

    def per_axis(self, name: str, least: int = 1) -> list[int]:
        """Returns a value for each spatial axis. A 2-D line may give any depth, even 0."""
        rank = self.integer("spatial_dim", least=2, most=3)
        return [self.integer(f"{name}_{axis}", least) for axis in "dhw"[-rank:]]
