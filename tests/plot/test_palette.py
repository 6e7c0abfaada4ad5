import subprocess
import sys

from jaxsgd.plot import styles

METHODS = ["gd", "sgd", "momentum", "nag", "adagrad", "rmsprop", "adam", "adamw"]


def test_the_eight_methods_have_eight_colours_and_dashes_in_any_case():
    assert len({style.color for style in styles(METHODS).values()}) == 8
    assert len({style.dashes for style in styles(METHODS).values()}) == 8
    assert list(styles(map(str.upper, METHODS)).values()) == list(styles(METHODS).values())


def test_a_name_keeps_its_style_in_other_company_and_in_another_process():
    alone = styles(["lion"])["lion"]
    assert styles([*METHODS, "muon", "lion"])["lion"] == alone
    script = "import jaxsgd as sg; print(sg.plot.styles(['lion'])['lion'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{alone}\n"


def test_no_two_names_look_alike():
    names = [*METHODS, "Adam", "SGD", *(f"method {index}" for index in range(150))]
    assert len({(style.color, style.dashes) for style in styles(names).values()}) == len(names)
    assert styles(names) == styles(reversed(names))


def test_the_names_of_one_figure_differ_in_colour():
    names = ["baseline", "ours", "muon", "sam", "WSD", "const"]
    assert len({style.color for style in styles(names).values()}) == len(names)
