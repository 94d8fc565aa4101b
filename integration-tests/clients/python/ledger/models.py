import enum
from decimal import Decimal

from sqlalchemy import BigInteger, Enum, ForeignKey, Identity, Index, Integer, Numeric, Text, UniqueConstraint
from sqlalchemy.dialects.postgresql import ARRAY, DOMAIN, JSONB
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


class Kind(enum.Enum):
    credit = 1
    debit = 2
    fee = 3


class Base(DeclarativeBase):
    pass


class Currency(Base):
    __tablename__ = "currencies"

    code: Mapped[str] = mapped_column(Text, primary_key=True)


class Account(Base):
    __tablename__ = "accounts"

    id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    holder: Mapped[str] = mapped_column(Text, comment="As on the passport")
    currency: Mapped[str] = mapped_column(ForeignKey("currencies.code"))
    allowed: Mapped[list[Kind]] = mapped_column(ARRAY(Enum(Kind)))
    version: Mapped[int] = mapped_column(server_default="1")
    entries: Mapped[list["Entry"]] = relationship(cascade="all, delete-orphan", order_by="Entry.id")

    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012 - SQLAlchemy declares it as an instance's.


class Entry(Base):
    __tablename__ = "entries"
    __table_args__ = (UniqueConstraint("account_id", "reference"), Index("entries_by_kind", "kind"))

    account_id: Mapped[int] = mapped_column(ForeignKey("accounts.id", ondelete="CASCADE"), primary_key=True)
    id: Mapped[int] = mapped_column(BigInteger, Identity(), primary_key=True)
    kind: Mapped[Kind]
    amount: Mapped[Decimal] = mapped_column(Numeric(12, 2))
    reference: Mapped[int] = mapped_column(DOMAIN("positive", Integer, check="VALUE > 0"))
    details: Mapped[dict[str, int] | None] = mapped_column(JSONB)
