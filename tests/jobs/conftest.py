import pytest

from tests.jobs.harness import Site


@pytest.fixture
def sites(tmp_path):
    """Makes sites that draw the same data when they are asked for the same files."""
    made = []

    def make():
        made.append(Site(tmp_path / f"site-{len(made)}"))
        return made[-1]

    yield make
    for site in made:
        site.close()


@pytest.fixture
def site(sites):
    return sites()
