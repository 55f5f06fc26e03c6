"""Settings that are derived: each table's, and each pass's."""

from passes.schedule import passes_from

STAGES = """
stages:
- {start: 20240102/3, dense_lr: 0.5, path: /live/%H, freeze: deep.*}
- {start: 2024-01-04, embedding_lr: 0, negative_rate: 0.1, freeze: []}
"""


def test_a_feature_sets_its_own_table_over_the_common_settings(loaded):
    config = loaded(
        "embedding={dim: 8, optimizer: {lr: 0.5, initial_sum: 2}}",
        "data.sparse=[{name: past, table: item}, user, {name: item, dim: 4, optimizer: {lr: 0.1}}]",
    )
    seen = {
        name: (t.dim, t.optimizer.lr, t.optimizer.initial_sum) for name, t in config.tables.items() if name
    }
    assert list(seen.items()) == [("item", (4, 0.1, 2)), ("user", (8, 0.5, 2))]


def test_another_optimizer_does_not_inherit_the_common_rate(loaded):
    own = loaded("embedding.optimizer.lr=7", "data.sparse.0.optimizer=adam").tables["user"]
    assert own.optimizer == loaded("embedding.optimizer=adam").embedding.optimizer.with_defaults()


def test_stages_begin_at_their_pass_and_build_on_each_other(loaded):
    config = loaded("data.sparse.0.optimizer={name: sgd, lr: 3}", more=STAGES)
    at = {str(pass_): config.at(pass_) for pass_ in passes_from(config.passes, None)}
    first, second = at["20240102/3"], at["20240104/1"]
    assert at["20240102/2"] is config
    assert at["20240103/24"] is first
    assert (first.train.optimizer.lr, first.train.freeze, first.tables) == (0.5, ("deep.*",), config.tables)
    assert (second.train.optimizer.lr, second.train.freeze) == (0.5, ())
    assert (second.data.path, second.data.negative_rate) == (("/live/%H",), 0.1)
    assert [(t.optimizer.name, t.optimizer.lr) for t in second.tables.values() if t.dim] == [
        ("sgd", 0),
        ("adagrad", 0),
    ]


def test_a_changed_copy_derives_its_own_tables(loaded):
    config = loaded()
    assert config.tables["user"].dim == 9
    assert (
        config.model_copy(update={"embedding": loaded("embedding.dim=3").embedding}).tables["user"].dim == 3
    )
