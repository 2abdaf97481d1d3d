import subprocess

import networkx as nx

from tests.native.building import PACKAGE

LAYERS = ["channels", "codec", "comm", "runtime", "_native"]


def names(path, *options):
    listing = subprocess.check_output(["nm", "--portability", *options, path], text=True)
    return [line.split()[0] for line in listing.splitlines()]


def test_the_c_files_depend_on_each_other_only_downward_and_in_no_circle(built_with):
    objects = built_with("address").objects
    definer = {
        name: source
        for source, path in objects.items()
        for name in names(path, "--defined-only", "--extern-only")
    }
    uses = nx.DiGraph(
        (source, definer[name])
        for source, path in objects.items()
        for name in names(path, "--undefined-only")
        if name in definer
    )
    assert {*uses} == {*objects}
    assert not [*nx.simple_cycles(uses)]
    layer = {source: LAYERS.index(source.relative_to(PACKAGE).parts[0]) for source in objects}
    assert not [(user, used) for user, used in uses.edges if layer[user] < layer[used]]
