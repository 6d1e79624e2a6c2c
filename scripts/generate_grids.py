"""Writes kernels/formats/grids.h from the codebooks in the `gguf` package: python scripts/generate_grids.py"""

from pathlib import Path

from gguf.quants import IQ2_S, IQ3_S, IQ3_XXS  # type: ignore[import-not-found]

HEADER = """\
// Written by scripts/generate_grids.py. The values are constants of the GGUF format.
#pragma once

#include <array>
#include <cstdint>

namespace volley {{

// The codebooks of IQ3_S, IQ3_XXS and IQ2_S, four magnitudes to a word; grid_word in packing.h indexes them.
// clang-format off
inline constexpr std::array<uint32_t, {count}> kGridWords{{
{lines}
}};
// clang-format on

}}  // namespace volley
"""


def main() -> None:
    words: list[str] = []
    for quant in (IQ3_S, IQ3_XXS, IQ2_S):
        quant.init_grid()
        words += [f"0x{word:08x}," for word in quant.grid.astype("u1").ravel().view("<u4")]
    lines = "\n".join("  " + "".join(words[i : i + 10]) for i in range(0, len(words), 10))
    target = Path(__file__).parent.parent / "kernels/formats/grids.h"
    target.write_text(HEADER.format(count=len(words), lines=lines))


if __name__ == "__main__":
    main()
