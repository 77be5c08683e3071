"""`read_structures` against ASE."""

import gzip

import ase.db
import ase.io
import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from tdgraph import DataLoader, DatasetWriter, GraphBatch, GraphDataset
from tdgraph.io import read_structures
from tdgraph.transforms import RandomOrientation

CELL = 'Lattice="2 0 0 0 2 0 0 0 2"'


@pytest.fixture
def write(tmp_path):
    def write(text, name="frames.xyz"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write


def frame(size, comment=None):
    return f"{size}\n{f'energy={size}' if comment is None else comment}\n" + "".join(
        f"H 0 0 {at}.5\n" for at in range(size)
    )


def assert_equal(got, expected):
    np.testing.assert_array_equal(got.numpy(), np.asarray(expected, got.numpy().dtype), strict=True)


def labelled():
    """Three atoms each, so that no size tells a cell from forces. The molecule has no stress."""
    crystal, water = bulk("Cu").repeat((3, 1, 1)), molecule("H2O")
    crystal.rattle(0.1, seed=0)
    crystal.calc = EMT()
    crystal.get_stress()
    crystal.set_constraint(FixAtoms([0]))
    water.calc = SinglePointCalculator(water, energy=-123456.789012, forces=np.arange(9.0).reshape(3, 3))
    return [crystal, water]


@pytest.mark.parametrize("name", [None, "a@1.extxyz", "frames.traj", "frames.db", "frames.json"])
def test_equal_to_ase(tmp_path, name):
    source = images = labelled()
    if name:
        ase.io.write(source := tmp_path / name, images)
        images = ase.io.read(source, ":", do_not_split_by_at_sign=True)
    dataset = read_structures(source)
    for row, (graph, atoms) in enumerate(zip(dataset, images, strict=True)):
        stress = np.full((3, 3), np.nan) if row else atoms.get_stress(voigt=False, apply_constraint=False)
        expected = {
            "z": atoms.numbers,
            "pos": atoms.positions,
            "cell": [atoms.cell[:]],
            "pbc": [atoms.pbc],
            "row": [row],
        }
        expected |= {"energy": [atoms.get_potential_energy()], "stress": [stress], "forces": atoms.get_forces(False)}
        assert set(graph.keys()) == set(expected) and graph.energy.dtype is torch.float64
        for field, values in expected.items():
            assert_equal(graph[field], values)


def test_labels_turn_with_the_atoms():
    dataset = read_structures(labelled()[0])
    (turned,) = DataLoader(GraphDataset(dataset, RandomOrientation()))
    rotation = torch.linalg.solve(dataset.cell[0], turned.cell[0])
    torch.testing.assert_close(turned.forces, dataset.forces @ rotation)
    torch.testing.assert_close(turned.stress[0], rotation.T @ dataset.stress[0] @ rotation)


@pytest.mark.parametrize(
    ("comment", "options"),
    [
        ('stress="1 6 5 6 2 4 5 4 3"', {}),
        ('stress="1 2 3 4 5 6"', {}),
        ('stress="1 2 3 4 5 6"', {"virial": False}),
        ("stress=[1, 2, 3, 4, 5, 6] a=[1]", {}),
        ("stress=[[1, 6, 5], [6, 2, 4], [5, 4, 3]]", {}),
        ('virial="-8 -48 -40 -48 -16 -32 -40 -32 -24"', {}),
        ('S="1 2 3 4 5 6" virial="0 0 0 0 0 0"', {"stress": "S"}),
        ('V="-8 -16 -24 -32 -40 -48" stress="0 0 0 0 0 0"', {"virial": "V"}),
    ],
)
def test_stress(write, comment, options):
    dataset = read_structures(write(frame(1, f"{CELL} {comment}")), **options)
    assert_equal(dataset.stress, [[[1, 6, 5], [6, 2, 4], [5, 4, 3]]])
    assert "energy" not in dataset[0] and "forces" not in dataset[0]


def test_other_keys(write):
    path = write(frame(1, 'dft_energy=2 dft_stress="1 2 3 4 5 6" energy_tol=1 calculate_stress=T'))
    with pytest.raises(ValueError, match="Pass energy='dft_energy', stress='dft_stress', or False"):
        read_structures(path)
    with pytest.raises(ValueError, match="no key 'E'. It has .*'dft_energy'"):
        read_structures(path, energy="E")
    dataset = read_structures(path, energy="dft_energy", stress=False)
    assert dataset.energy.tolist() == [2] and "stress" not in dataset[0]
    assert "energy" not in read_structures(write(frame(1, "a minimum energy path")))[0]


def test_keep(write):
    charged = "2\nProperties=species:S:1:pos:R:3:q:R:1 kind=dimer step=4\nH 0 0 0 0.5\nH 0 0 1 -0.5\n"
    dataset = read_structures(write(charged + frame(1, "step=5")), keep=["q", "kind", "step", "file"])
    assert_equal(dataset.q, [0.5, -0.5, np.nan])
    assert (dataset.kind, dataset.step.tolist(), dataset.file) == (["dimer", ""], [4, 5], ["frames.xyz"] * 2)


TEXT = frame(1) + frame(2) + frame(3, "")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("\ufeff" + TEXT, "a.xyz"),
        (TEXT.replace("\n", "\r"), "a.XYZ"),
        (TEXT.replace("\n", " \r\n")[:-3], "a.xyz"),
        ("\n" + frame(1) + "\n \n" + frame(2) + frame(3, "") + "\n\n", "a.xyz"),
        (gzip.compress(TEXT.encode()), "a.xyz.gz"),
    ],
    ids=range(5),
)
def test_files_as_people_save_them(write, text, name):
    dataset = read_structures(write(text, name))
    assert_equal(dataset.energy, [1, 2, np.nan])
    assert dataset.pos[:, 2].tolist() == [0.5, 0.5, 1.5, 0.5, 1.5, 2.5]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (frame(3)[:-10], "should have 3 atoms, and has 2"),
        (frame(3)[:-5] + "\n", "last line is cut short"),
        (frame(2).replace("1.5", "1.x"), "1.x"),
        (frame(2).replace("1.5", "nan"), "not finite"),
        (frame(2, "energy=high"), "high"),
    ],
)
def test_a_bad_frame(write, bad, cause):
    path = write(frame(1) + bad + frame(4))
    with pytest.raises(ValueError, match=rf"frames.xyz, row 1 \(line 4\): .*{cause}"):
        read_structures(path)
    with pytest.warns(UserWarning, match="Skipped 1 of 3"):
        dataset = read_structures(path, on_error="skip")
    assert dataset.energy.tolist() == [graph.num_nodes for graph in dataset] == [1, 4]
    assert dataset.row.tolist() == [0, 2] and dataset.info["skipped"][0][0] == 1


def test_a_folder(write, tmp_path):
    for name, element in (("b.cif", "Cu"), ("a.cif", "Al")):
        ase.io.write(tmp_path / name, bulk(element))
    write("a,1\nb,2\n", "id_prop.csv"), write("Two crystals", "README.md"), write("data_c\n", "c.cif")
    with pytest.raises(ValueError, match="c.cif, row 2"):
        read_structures(tmp_path)
    with pytest.warns(UserWarning, match="Skipped 1 of 3"):
        dataset = read_structures(tmp_path, keep="file", on_error="skip")
    assert (dataset.file, dataset.z.tolist()) == (["a.cif", "b.cif"], [13, 29])
    with pytest.raises(FileNotFoundError, match="d.cif"):
        read_structures([tmp_path / "a.cif", tmp_path / "d.cif"], on_error="skip")


def test_one_atoms_that_moves():
    def steps(calculate):
        atoms = labelled()[0]
        for step in range(2):
            atoms.positions[1, 0], atoms.arrays["q"] = step, atoms.positions[:, 0]
            if calculate:
                atoms.get_forces()
            yield atoms

    dataset = read_structures(steps(True), keep="q")
    assert dataset.pos[1::3, 0].tolist() == dataset.q[1::3].tolist() == [0, 1] and dataset.energy.diff() != 0
    with pytest.raises(ValueError, match="row 0: its calculator's results are for other positions"):
        read_structures(steps(False))


def test_an_atoms_is_no_graph(tmp_path):
    for source in (bulk("Cu"), [bulk("Cu")]):
        with pytest.raises(TypeError, match="read_structures"):
            GraphBatch.from_pyg(source)
        with pytest.raises(TypeError, match="read_structures"), DatasetWriter(tmp_path / "saved") as writer:
            writer.add(source)


def test_a_virial_is_no_stress(write):
    path = write(frame(1, f'{CELL} dft_virial="1 2 3 4 5 6" dft_stress="1 2 3 4 5 6"'))
    with pytest.raises(ValueError, match="pass virial='dft_virial'"):
        read_structures(path, stress="dft_virial")
    with pytest.raises(ValueError, match="pass stress='dft_stress'"):
        read_structures(path, virial="dft_stress")


def test_a_cell_and_columns_in_lower_case(write):
    text = f'1\n{CELL.lower()} properties=species:S:1:pos:R:3:force:R:3 virial="8 8 8 0 0 0"\nH 0 0 0 1 2 3\n'
    (graph,) = read_structures(write(text))
    assert graph.pbc.all() and graph.forces.tolist() == [[1, 2, 3]]
    assert_equal(graph.cell[0], 2 * np.eye(3))
    assert_equal(graph.stress[0], -np.eye(3))
    assert read_structures(write(frame(1, "lattice=fcc")), keep="lattice").lattice == ["fcc"]


def test_an_apostrophe_hides_no_key(write):
    names = {"2'-deoxy": "2'-deoxy", "'a b'": "a b", '"5\' end"': "5' end"}
    dataset = read_structures(write("".join(frame(1, f"name={name} energy=3") for name in names)), keep="name")
    assert dataset.name == list(names.values()) and dataset.energy.tolist() == [3] * 3


def test_frames_that_name_a_label_differently(write):
    with pytest.raises(ValueError, match="'dft_energy'.*one name"):
        read_structures(write(frame(1) + frame(1, "dft_energy=2")))
    dataset = read_structures(write(frame(1, "energy=1 kinetic_energy=5") + frame(1, "kinetic_energy=5")))
    assert_equal(dataset.energy, [1, np.nan])


@pytest.mark.parametrize("name", ["frames.db", "frames.json"])
def test_the_keys_of_a_database(tmp_path, name):
    ase.db.connect(tmp_path / name).write(bulk("Cu"), gap=1.5, dft_energy=-3.0, data={"dft_forces": np.ones((1, 3))})
    (graph,) = read_structures(tmp_path / name, energy="dft_energy", forces="dft_forces", keep="gap")
    assert (graph.energy.item(), graph.gap.item(), graph.forces.tolist()) == (-3, 1.5, [[1, 1, 1]])


def test_nothing_is_made_up_for_a_lammps_dump(write):
    head = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 4\n0 4\nITEM: ATOMS id type"
    (graph,) = read_structures(write(f"{head} element x y z fx fy fz\n1 1 Cu 0 0 0 1 2 3\n", "md.dump"))
    assert graph.z.tolist() == [29] and graph.forces.tolist() == [[1, 2, 3]] and "energy" not in graph
    with pytest.raises(ValueError, match="md.dump, row 0: its atoms have types"):
        read_structures(write(f"{head} x y z\n1 1 0 0 0\n", "md.dump"))


def test_partly_occupied_sites_are_listed(write, tmp_path):
    ase.io.write(tmp_path / "a.cif", bulk("Cu"))
    write((tmp_path / "a.cif").read_text().replace("1.0000\n", "0.5\n"), "b.cif")
    with pytest.warns(UserWarning, match="1 of 2 frames have partly occupied sites.*b.cif, row 1"):
        assert read_structures(tmp_path).info == {"disordered": [1]}
