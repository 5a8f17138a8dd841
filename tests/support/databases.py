from contextlib import contextmanager

import sqlalchemy as sa

from probetrack.connections import connect_database


@contextmanager
def open_database(settings, name="test"):
    database = connect_database(settings, name)
    yield database
    database.dispose()


def query_scalars(database, statement):
    with database.begin() as connection:
        return connection.scalars(sa.text(statement)).all()
