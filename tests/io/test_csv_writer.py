from pneumetry.io.csv_writer import write_csv


def test_write_csv_escapes_formulas_but_not_numbers(tmp_path):
    write_csv(tmp_path / "a.csv", [{"=id": "=1+1", "hu": -800.5, "none": None}])
    assert (tmp_path / "a.csv").read_text().splitlines() == ["'=id,hu,none", "'=1+1,-800.5,"]
