import networkx as nx
from hypothesis import given
from hypothesis import strategies as st

from cgraph.compiler.ranking import Ranking


@given(st.lists(st.permutations(range(8)).map(lambda nodes: nodes[:2]), max_size=40))
def test_an_edge_is_refused_exactly_when_it_closes_a_cycle(edges):
    graph = nx.empty_graph(8, nx.DiGraph)
    ranking = Ranking(graph)
    for first, second in edges:
        is_safe = not nx.has_path(graph, second, first)
        graph.add_edge(first, second)
        if ranking._rank[first] > ranking._rank[second]:
            assert ranking.put_before(first, second) == is_safe
        if not is_safe:
            graph.remove_edge(first, second)
        assert all(ranking._rank[before] < ranking._rank[after] for before, after in graph.edges)
