import cgraph


@cgraph.remote
class Stage:
    def __init__(self, suffix):
        self.suffix = suffix

    def forward(self, text):
        return text + self.suffix


first, second = Stage.remote(", world"), Stage.remote("!")

with cgraph.InputNode() as inp:
    dag = second.forward.bind(first.forward.bind(inp))

with dag.experimental_compile() as graph:
    print(graph.execute("Hello").get())
