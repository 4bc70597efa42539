"""Turn a public data set, as its authors distribute it, into the file that its recipe reads.

python scripts/prepare_data.py fsmol|tox21|omniglot|faces|speech SOURCE [--out data]

docs/recipes.md says where to get each SOURCE. The first two need RDKit.
"""

import argparse
import gzip
import json
import sys
import wave
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

Arrays = dict[str, NDArray]

BITS = 1024
ROLE_BITS = 512  # of a Morgan fingerprint whose atoms are donors, acceptors and so on
PROPERTIES = (
    *("MQNs_", "CalcCrippenDescriptors", "CalcTPSA", "CalcExactMolWt", "CalcFractionCSP3"),
    *("CalcNumAromaticRings", "SlogP_VSA_", "SMR_VSA_", "PEOE_VSA_"),
)
# The s.d. of each descriptor. Counts stay unscaled, since that would magnify the rare ones.
SPREADS = {"properties": 0.4, "autocorrelations": 0.2}
# The split of Vinyals et al. (2016). Gurmukhi is divided between training and test.
OMNIGLOT_VAL = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
OMNIGLOT_TEST = (
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Oriya", "Sylheti", "Tengwar"),
    *("Old_Church_Slavonic_(Cyrillic)", "Syriac_(Serto)", "Tibetan", "ULOG"),
)


def find(source: Path, pattern: str) -> list[Path]:
    return sorted(source.glob(pattern)) or sys.exit(f"{source} has no files like {pattern}.")


def molecule(smiles: str) -> Any:
    """Some molecules break RDKit's rules of valence. They are kept, without those checks."""
    from rdkit import Chem, RDLogger

    RDLogger.DisableLog("rdApp.*")  # type: ignore[attr-defined]
    parsed = Chem.MolFromSmiles(smiles)
    if parsed is None:
        parsed = Chem.MolFromSmiles(smiles, sanitize=False)
        parsed.UpdatePropertyCache(strict=False)
        steps = Chem.SanitizeFlags
        lenient = steps.SANITIZE_ALL ^ steps.SANITIZE_PROPERTIES ^ steps.SANITIZE_KEKULIZE
        Chem.SanitizeMol(parsed, lenient, catchErrors=True)
    return parsed


def describe(smiles: Iterable[str]) -> Iterator[Arrays]:
    """Each molecule's fingerprints and descriptors. Of RDKit's, these are among the cheapest."""
    from rdkit.Chem import rdFingerprintGenerator as generators
    from rdkit.Chem import rdMolDescriptors, rdReducedGraphs

    by_element = generators.GetMorganGenerator(radius=2, fpSize=BITS)
    by_role = generators.GetMorganGenerator(
        radius=2, fpSize=ROLE_BITS, atomInvariantsGenerator=generators.GetMorganFeatureAtomInvGen()
    )
    for parsed in map(molecule, smiles):
        counts = [morgan.GetCountFingerprintAsNumPy(parsed) for morgan in (by_element, by_role)]
        yield {
            "counts": np.hstack([*counts, rdReducedGraphs.GetErGFingerprint(parsed)]),
            "properties": np.hstack([getattr(rdMolDescriptors, x)(parsed) for x in PROPERTIES]),
            "autocorrelations": np.array(rdMolDescriptors.CalcAUTOCORR2D(parsed)),
        }


def molecule_inputs(descriptions: Iterable[Arrays], trained: NDArray) -> NDArray:
    """Signed logarithms, centred and scaled on the molecules with the numbers in `trained`."""
    logarithms = defaultdict(list)
    for description in descriptions:
        for name, values in description.items():
            logarithms[name].append((np.sign(values) * np.log1p(np.abs(values))).astype(np.float32))
    blocks = []
    for name in list(logarithms):
        block = np.stack(logarithms.pop(name))
        block -= block[trained].mean(0, dtype=np.float64)
        if name in SPREADS:
            block = SPREADS[name] * (block / (block[trained].std(0) + 1e-6)).clip(-4, 4)
        blocks.append(block.astype(np.float16))
    return np.hstack(blocks)


def fsmol(source: Path) -> Arrays:
    rows = []
    for split in ("train", "valid", "test"):
        for file in find(source, f"{split}/*.jsonl.gz"):
            with gzip.open(file, "rt", encoding="utf-8") as lines:
                rows += [
                    (file.name.partition(".")[0], split, row["SMILES"], int(float(row["Property"])))
                    for row in map(json.loads, lines)
                ]
    task, split, smiles, label = zip(*rows, strict=True)
    number, distinct = pd.factorize(pd.Series(smiles))
    trained = np.unique(number[np.array(split) == "train"])
    inputs = molecule_inputs(describe(distinct), trained)[number]
    return {"task": np.array(task), "split": np.array(split), "label": np.array(label), "x": inputs}


def tox21(source: Path) -> pd.DataFrame:
    """MoleculeNet's scaffold split: whole scaffolds, the commonest first, fill 80%, 10% and 10%."""
    from rdkit.Chem import rdFingerprintGenerator
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    table = pd.read_csv(source).drop(columns="mol_id", errors="ignore")
    molecules = list(map(molecule, table["smiles"]))
    scaffolds = table.groupby([MurckoScaffoldSmiles(mol=m) for m in molecules]).indices.values()
    split, train, valid = np.full(len(table), "test", "U5"), 0, 0
    for rows in sorted(scaffolds, key=lambda rows: (len(rows), rows[0]), reverse=True):
        if train + len(rows) <= 0.8 * len(table):
            split[rows], train = "train", train + len(rows)
        elif train + valid + len(rows) <= 0.9 * len(table):
            split[rows], valid = "valid", valid + len(rows)
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=BITS)
    bits = pd.DataFrame(np.stack([morgan.GetFingerprintAsNumPy(m) for m in molecules]))
    return pd.concat([table.assign(split=split), bits.add_prefix("fp")], axis=1)


def omniglot(source: Path) -> Arrays:
    """Ink is bright. As is usual, each turn of a training character is a further character."""
    rows = []
    for file in find(source, "images_*/*/character*/*.png"):
        alphabet, number = file.parts[-3], int(file.parent.name.removeprefix("character"))
        test = alphabet in OMNIGLOT_TEST or (alphabet == "Gurmukhi" and number > 41)
        split = "test" if test else "val" if alphabet in OMNIGLOT_VAL else "train"
        with Image.open(file) as image:
            ink = 255 - np.asarray(image.convert("L").resize((28, 28), Image.Resampling.LANCZOS))
        turns = range(4 if split == "train" else 1)
        rows += [(np.rot90(ink, k), f"{alphabet}/{number}/{90 * k}", split) for k in turns]
    return columns(rows, "images", "character", "vinyals_split")


def faces(source: Path) -> Arrays:
    rows = []
    for file in find(source, "s*/*.pgm"):
        with Image.open(file) as image:
            rows.append((np.asarray(image), int(file.parent.name[1:])))
    return columns(rows, "images", "person")


def speech(source: Path) -> Arrays:
    rows = [(log_mel(file), file.stem.split("_")[1]) for file in find(source, "**/*_*_*.wav")]
    return columns(rows, "features", "speaker")


def log_mel(file: Path, bands: int = 24, frames: int = 12, window: int = 256) -> NDArray:
    """The power in mel bands, averaged over equal stretches of the recording."""
    with wave.open(str(file)) as sound:
        rate, channels = sound.getframerate(), sound.getnchannels()
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2")[::channels] / 2**15
    samples = np.pad(samples, (0, max(0, window + 64 * frames - len(samples))))
    pieces = np.lib.stride_tricks.sliding_window_view(samples, window)[::64] * np.hanning(window)
    power = np.abs(np.fft.rfft(pieces) / window) ** 2
    mel = np.log1p(np.fft.rfftfreq(window, 1 / rate) / 700)
    triangles = (1 - np.abs(mel / mel[-1] * (bands + 1) - np.c_[1 : bands + 1])).clip(0)
    stretches = [part.mean(0) for part in np.array_split(power, frames)]
    return np.log(triangles @ np.transpose(stretches) + 1e-10).astype(np.float32)


def columns(rows: list[Any], *names: str) -> Arrays:
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def main() -> None:
    readers = {read.__name__: read for read in (fsmol, tox21, omniglot, faces, speech)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=readers)
    parser.add_argument("source", type=Path)
    parser.add_argument("--out", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    data: Any = readers[arguments.name](arguments.source)
    arguments.out.mkdir(parents=True, exist_ok=True)
    if isinstance(data, pd.DataFrame):
        data.to_parquet(path := arguments.out / f"{arguments.name}.parquet")
    else:
        np.savez(path := arguments.out / f"{arguments.name}.npz", **data)
    print(f"Wrote {path}. Next: ldr train experiment={arguments.name} data.path={path}")


if __name__ == "__main__":
    main()
