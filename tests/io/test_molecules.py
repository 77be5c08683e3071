"""`read_molecules` against PyG and RDKit, on tables as people save them."""

import gzip
import subprocess
import sys
import zipfile
from math import nan

import pytest
import torch
from rdkit import Chem
from rdkit.Chem import AllChem
from torch_geometric.utils import from_rdmol, from_smiles

from tdgraph import DataLoader, DatasetWriter, GraphBatch, GraphDataset
from tdgraph.io import molecules, read_molecules, read_rows, table

SMILES = ["C[C@H](N)C(=O)O", "c1ccccc1/C=C\\F", "[Na+].[Cl-]", "[CH3]", "N->[Pt]", "[2H]C#N"]
CLEAN = "id,smiles,A,B\n007,CCO,1.5,0\n8,c1ccccc1,,1\n9,[Na+],-20.25,\n"
Y = [[1.5, 0], [nan, 1], [-20.25, nan]]


@pytest.fixture
def write(tmp_path):
    def write(text, name="molecules.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def assert_equal(got, expected):
    torch.testing.assert_close(got, torch.as_tensor(expected), rtol=0, atol=0, equal_nan=True)


def assert_graphs(dataset, expected):
    for graph, other in zip(dataset, expected, strict=True):
        for name in ("x", "edge_index", "edge_attr"):
            assert_equal(graph[name], other[name])


@pytest.mark.parametrize("workers", [0, 2])
def test_equal_to_from_smiles(write, monkeypatch, workers):
    monkeypatch.setattr(molecules, "RUN", 2)
    dataset = read_molecules(write("\n".join(["smiles", *SMILES * 4])), num_workers=workers)
    assert_graphs(dataset, map(from_smiles, SMILES * 4))
    assert dataset.smiles == SMILES * 4 and dataset.row.tolist() == list(range(24)) and "y" not in dataset[0]
    assert DataLoader(dataset).explain().startswith("gather")


def test_molecules_without_any_bond(write):
    assert_graphs(read_molecules(write("smiles\nC\nO\n")), map(from_smiles, "CO"))


SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-20.25", '"-20,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "letter case": CLEAN.replace("id,smiles,A,B", "ID,SMILES,a,b"),
    "a longer name": "SMILES of my assay\n" + CLEAN.replace("smiles", "canonical_smiles"),
    "spaces": CLEAN.replace(",", " , "),
    "NA": CLEAN.replace(",,", ",NA,").replace(",\n", ",n/a\n"),
    "a title": "Assay 5, second run\n\n" + SEMICOLONS,
    "quotes": "\n".join('"' + line.replace(",", '";"') + '"' for line in CLEAN.splitlines()),
    "a last separator": CLEAN.replace("\n", ",\n"),
    "other spellings": CLEAN.replace("1.5", "15E-1").replace("-20", "−20").replace(",1\n", ",TRUE\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_people_save_them(write, form):
    dataset = read_molecules(write(SAVED[form]), ["A", "B"], keep="id")
    assert dataset.smiles == ["CCO", "c1ccccc1", "[Na+]"] and dataset.id == ["007", "8", "9"]
    assert dataset.row.tolist() == [0, 1, 2] and dataset.info == {"targets": ["A", "B"]}
    assert_equal(dataset.y, Y)


def test_a_table_of_many_chunks(write, monkeypatch):
    monkeypatch.setattr(table, "CELLS_AT_ONCE", 60)
    text = "A title\n\nsmiles,A\n" + "".join(f"C,{at}\n" + "\n" * (at % 7) for at in range(40))
    assert read_molecules(write(text), "A").y[:, 0].tolist() == list(range(40))
    with pytest.raises(ValueError, match=rf"row 40 \(line {len(text.splitlines()) + 1}\)"):
        read_molecules(write(text + "C,x"), "A")


def test_compressed(write, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("m.csv", CLEAN)
    packed = gzip.compress(CLEAN.encode())
    for path in (write(packed, "m.CSV.gz"), tmp_path / "m.zip"):
        assert_equal(read_molecules(path, ["A", "B"]).y, Y)
    with pytest.raises(ValueError, match="cut.csv.gz cannot be decompressed"):
        read_molecules(write(packed[:-12], "cut.csv.gz"))


BAD = {
    "C1CC,7": "'C1CC' is no valid SMILES",
    "C(C)(C)(C)(C)C,7": "valence",
    "CC O,7": "has a space",
    "CCé,7": "no valid SMILES",
    ",7": "no SMILES",
    "[Fe+7],7": "no code for the formal_charge 7",
    "CC,<7": "column 'A', '<7' is no number",
    "CC,inf": "'inf' is no number",
    "CC,1e60": "too large",
    'CC,"1,234"': "fraction or thousands",
    "CC,7,5": "3 cells, and the header has 2",
    "CC": "1 cells, and the header has 2",
}


@pytest.mark.parametrize("line", BAD)
def test_a_bad_row_is_named(write, line):
    with pytest.raises(ValueError, match=rf"molecules.csv, row 1 \(line 4\): .*{BAD[line]}"):
        read_molecules(write(f"smiles,A\nC,1\n\n{line}\nN,2\n"), "A")


@pytest.mark.parametrize("workers", [0, 1])
def test_skipping_keeps_each_label_with_its_molecule(write, monkeypatch, tmp_path, workers):
    monkeypatch.setattr(molecules, "RUN", 3)
    lines = [line for size, bad in enumerate(BAD, 1) for line in (bad, f"{'C' * size},{size}")]
    path = write("\n".join(["smiles,A", *lines]))
    with pytest.warns(UserWarning, match="Skipped 12 of 24 rows") as warned:
        dataset = read_molecules(path, "A", keep="A", on_error="skip", num_workers=workers)
    assert sum("Skipped" in str(warning.message) for warning in warned) == 1
    assert_graphs(dataset, (from_smiles("C" * size) for size in range(1, 13)))
    assert dataset.y[:, 0].tolist() == dataset.A.tolist() == list(map(len, dataset.smiles)) == list(range(1, 13))
    assert read_rows(path)["smiles"][dataset.row.tolist()].tolist() == dataset.smiles
    dataset.save(tmp_path / "saved")
    assert [row for row, _ in GraphDataset.load(tmp_path / "saved").info["skipped"]] == list(range(0, 24, 2))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("smiles;A\nC;1,234", [1.234]),
        ("smiles\tA\nC\t1,234\nC\t2,5", [1.234, 2.5]),
        ("smiles,A\nC,1.234", [1.234]),
        ("smiles\tA\nC\t1,234\nC\t2.5", None),
        ("smiles;A\nC;1.234\nC;2,5", None),
        ("smiles;A\nC;-1.234,5\nC;1\xa0234,5\nC;1.000.000", [-1234.5, 1234.5, 1e6]),
        ("smiles\tA\nC\t1,234.5\nC\t1,000,000\nC\t1 000", [1234.5, 1e6, 1e3]),
        ("smiles;A\nC;1.234\nC;1.000.000", None),
        ("smiles;A\nC;1,234\nC;1,000,000", None),
    ],
)
def test_thousands_are_not_guessed(write, text, expected):
    if expected is None:
        with pytest.raises(ValueError, match="row 0.*fraction or thousands"):
            read_molecules(write(text), "A")
    else:
        assert_equal(read_molecules(write(text), "A").y[:, 0], expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"targets": ["C"]}, "no column 'C'. It has 'id', 'smiles', 'A', 'B'"),
        (SEMICOLONS.replace("smiles", "mol"), {}, "It has 'id', 'mol', 'A', 'B'.*smiles="),
        ("smiles_a,smiles_b\nC,N", {}, "smiles="),
        ("smiles,A,A\nC,1,2", {"targets": "A"}, "2 columns named 'A'"),
        ("smiles,x\nC,1", {"keep": "x"}, "another meaning"),
        ('smiles,A\nC,1\nC,1\nC,1\nN,"2\nO,3\n', {"on_error": "skip"}, "no regular table"),
        ('id,smiles\n"a" b,C\nc,N\n', {}, "no regular table"),
        ("smiles\nQ", {"on_error": "skip"}, "Every row was skipped"),
        ("smiles\n", {}, "holds no molecules"),
        ("", {}, "is empty"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN, {"on_error": "ignore"}, "'raise' or 'skip'"),
    ],
)
def test_a_bad_file_or_argument(write, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_molecules(write(text), **options)


def test_kept_columns_are_values_of_graphs(write):
    dataset = read_molecules(write("mol,batch_index,w\nC,3,0.1\nO,4,\n"), smiles="mol", keep=["batch_index", "w"])
    (batch,) = DataLoader(dataset, 2)
    assert batch.batch_index.tolist() == [3, 4]
    assert_equal(batch.w, torch.tensor([0.1, nan], dtype=torch.float64))


def record(smiles, label, solid=False):
    mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(mol, randomSeed=0) if solid else AllChem.Compute2DCoords(mol)
    return Chem.MolToMolBlock(mol) + f">  <pIC50>\n{label}\n\n" * (label is not None) + "$$$$\n"


@pytest.mark.parametrize("solid", [False, True])
def test_sdf(write, solid):
    text = record(SMILES[0], 1.5, solid) + record(SMILES[1], None, solid)
    mols = list(Chem.SDMolSupplier(str(write(text, "plain.sdf")), removeHs=not solid))
    dataset = read_molecules(write(gzip.compress(text.replace("\n", " \r\n").encode()), "m.SDF.gz"), "pic50")
    assert_graphs(dataset, map(from_rdmol, mols))
    assert_equal(dataset.y, [[1.5], [nan]])
    assert dataset.smiles == list(map(Chem.CanonSmiles, SMILES[:2])) and ("pos" in dataset[0]) == solid
    for graph, mol in zip(dataset, mols) if solid else ():
        assert_equal(graph.pos, torch.tensor(mol.GetConformer().GetPositions()).float())


def test_damaged_records_of_an_sdf(write):
    good = [record("C" * size, size, solid=True) for size in range(1, 5)]
    bad = [good[1][:150] + "\n$$$$\n", record("N", 9), good[0].replace(" C ", " F "), good[0][:-6]]
    path = write("".join(text for pair in zip(good, bad) for text in pair), "m.sdf")
    with pytest.raises(ValueError, match=r"m.sdf, row 1 \(line \d+\): RDKit cannot read"):
        read_molecules(path)
    with pytest.warns(UserWarning, match="Skipped 4 of 8"):
        dataset = read_molecules(path, "pIC50", on_error="skip")
    assert dataset.y[:, 0].tolist() == list(map(len, dataset.smiles)) == [1, 2, 3, 4]
    assert [len(graph.pos) for graph in dataset] == [5, 8, 11, 14] and dataset.pos.isfinite().all()
    for (_, message), cause in zip(dataset.info["skipped"], ("cannot read", "2D", "valence", "ends before")):
        assert cause in message
    assert read_rows(path)["pIC50"][dataset.row.tolist()].tolist() == list("1234")
    with pytest.raises(ValueError, match="no data field 'Ki'. It has 'name', 'pIC50'"):
        read_molecules(path, "Ki", on_error="skip")


def test_a_mol_is_no_graph(tmp_path):
    mol = Chem.MolFromSmiles("CC")
    for source in (mol, [mol], [Chem.RWMol(mol)]):
        with pytest.raises(TypeError, match="read_molecules"):
            GraphBatch.from_pyg(source)
        with pytest.raises(TypeError, match="read_molecules"), DatasetWriter(tmp_path / "saved") as writer:
            writer.add(source)


def test_the_libraries_are_extras(write):
    script = """if True:
        import sys
        sys.modules.update(rdkit=None, ase=None, pandas=None)
        import tdgraph
        for read in (tdgraph.io.read_molecules, tdgraph.io.read_structures):
            try:
                read(sys.argv[1])
            except ModuleNotFoundError as error:
                print(error)
    """
    out = subprocess.run([sys.executable, "-c", script, write(CLEAN)], capture_output=True, text=True, check=True)
    assert [line.split(": ")[1] for line in out.stdout.splitlines()] == ["pip install rdkit pandas", "pip install ase"]


def test_a_comma_too_many_before_an_empty_last_cell(write):
    with pytest.raises(ValueError, match="row 0.*4 cells, and the header has 3"):
        read_molecules(write("smiles,A,B\nC,1,5,\nN,2,\n"), ["A", "B"])
    assert_equal(read_molecules(write("smiles,A,B\nC,1,5,\nN,2,,\n"), ["A", "B"]).y, [[1, 5], [2, nan]])


def test_stray_quotes_swallow_no_rows(write):
    with pytest.raises(ValueError, match="a quote in line 3 joins 2 whole rows"):
        read_molecules(write('smiles\tA\tnote\nC\t1\tdry\nN\t2\t"\nO\t3\t"\n'), "A", on_error="skip")


def test_cells_of_several_lines(write):
    text = 'smiles,A,"the\nnote"\nC,1,"dry,\nthen wet"\nN,2,\n'
    assert_equal(read_molecules(write(text), "A").y, [[1.0], [2.0]])
    with pytest.raises(ValueError, match=r"row 2 \(line 6\)"):
        read_molecules(write(text + "Q,3,\n"))


def test_rows_keep_a_note_without_a_heading(write):
    assert read_rows(write("smiles,A,,\nC,1,,\nN,2,,redo\n")).to_numpy().tolist() == [
        ["C", "1", ""],
        ["N", "2", "redo"],
    ]


def test_columns_are_named_by_text(write):
    with pytest.raises(TypeError, match="by their names"):
        read_molecules(write(CLEAN), [2])


def test_an_sdf_without_empty_lines_after_its_values(write):
    text = record("C", 1.5).replace(">  <pIC50>", "> <id>\n>10\n> <pIC50>").replace("\n\n$$$$", "\n$$$$")
    dataset = read_molecules(write(text * 2, "m.sdf"), "pIC50", keep="id")
    assert dataset.y.tolist() == [[1.5]] * 2 and dataset.id == [">10"] * 2
