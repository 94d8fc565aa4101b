"""SQLAlchemy and Alembic, in a test database of their own making."""

import os
from decimal import Decimal
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from sqlalchemy.dialects import postgresql
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session, joinedload, selectinload
from sqlalchemy.schema import CreateTable

from ledger.models import Account, Entry, Kind


def introspect(engine: sa.Engine) -> None:
    inspector = sa.inspect(engine)
    assert isinstance(inspector, postgresql.base.PGInspector)
    print(inspector.get_schema_names(), sorted(inspector.get_sequence_names()), inspector.get_view_names())
    print(inspector.get_enums("*"), inspector.get_domains())
    reflected = sa.MetaData()
    reflected.reflect(engine)
    for name, table in sorted(reflected.tables.items()):
        print(CreateTable(table).compile(engine), inspector.get_indexes(name), inspector.get_check_constraints(name))
        with engine.connect() as connection:
            print(connection.execute(table.select().order_by(*table.primary_key)).all())


def fill(session: Session) -> None:
    for number in range(6):
        entries = [
            Entry(kind=kind, amount=Decimal(number * kind.value) / 4, reference=kind.value, details={"day": number})
            for kind in Kind
        ]
        currency = "JPY" if number % 2 else "EUR"
        session.add(Account(holder=f"client {number}", currency=currency, allowed=list(Kind), entries=entries))


def read(session: Session) -> None:
    for loading in (joinedload, selectinload):
        accounts = sa.select(Account).options(loading(Account.entries)).order_by(Account.id.desc()).limit(3)
        print([(it.id, it.allowed, [entry.id for entry in it.entries]) for it in session.scalars(accounts).unique()])
        session.expunge_all()
    totals = sa.select(Account.currency, Entry.kind, sa.func.sum(Entry.amount)).join(Account.entries)
    print(session.execute(totals.group_by(Account.currency, Entry.kind).order_by(Account.currency, Entry.kind)).all())
    streamed = sa.select(Entry.id).where(Entry.details["day"].as_integer() > 2).order_by(Entry.id)
    print(list(session.scalars(streamed.execution_options(yield_per=4))))


def write(session: Session) -> None:
    for account in session.scalars(sa.select(Account).order_by(Account.id).with_for_update()):
        account.holder = account.holder.title()
    session.delete(session.get_one(Account, 6))
    rows = [{"account_id": account, "kind": Kind.fee, "amount": 1, "reference": 3} for account in (1, 2, 7, 8)]
    upsert = postgresql.insert(Entry).values(rows)
    upsert = upsert.on_conflict_do_update(
        index_elements=["account_id", "reference"], set_={"amount": Entry.amount + upsert.excluded.amount}
    )
    print(sorted(session.execute(upsert.returning(Entry.account_id, Entry.amount))))
    try:
        with session.begin_nested():
            session.execute(sa.update(Entry).values(amount=0))
            session.add(Entry(account_id=6, kind=Kind.fee, amount=1, reference=9))
    except IntegrityError as error:
        print(error.orig)


def migrate_and_run(engine: sa.Engine) -> None:
    with engine.connect() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).with_name("ledger")))
        command.upgrade(config, "head")
        # It fails if what it reflects differs from the models.
        command.check(config)
        connection.rollback()
        for step in (fill, read, write):
            print("#", step.__name__)
            with Session(engine) as session, session.begin():
                step(session)
        introspect(engine)
        for target in ("tables", "base"):
            command.downgrade(config, target)
            introspect(engine)


url = sa.make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg")
with sa.create_engine(url, isolation_level="AUTOCOMMIT").connect() as administrator:
    administrator.execute(sa.text("CREATE DATABASE test_ledger"))
    ledger = sa.create_engine(url.set(database="test_ledger"), pool_pre_ping=True)
    migrate_and_run(ledger)
    ledger.dispose()
    administrator.execute(sa.text("DROP DATABASE test_ledger"))
