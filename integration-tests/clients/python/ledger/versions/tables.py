import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY, DOMAIN, ENUM

revision = "tables"
down_revision = None


def upgrade() -> None:
    kind = ENUM("credit", "debit", name="kind", create_type=False)
    kind.create(op.get_bind())
    currencies = op.create_table("currencies", sa.Column("code", sa.Text, primary_key=True))
    op.bulk_insert(currencies, [{"code": "EUR"}, {"code": "JPY"}])
    op.create_table(
        "accounts",
        sa.Column("id", sa.BigInteger, primary_key=True),
        sa.Column("name", sa.String(20)),
        sa.Column("currency", sa.Text, sa.ForeignKey("currencies.code"), nullable=False),
        sa.Column("allowed", ARRAY(kind), nullable=False),
    )
    op.create_table(
        "entries",
        sa.Column("account_id", sa.BigInteger, primary_key=True),
        sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
        sa.Column("kind", kind, nullable=False),
        sa.Column("amount", sa.Integer, nullable=False),
        sa.Column("reference", DOMAIN("positive", sa.Integer, check="VALUE > 0"), nullable=False),
    )
    op.execute("INSERT INTO accounts (currency, allowed) SELECT 'EUR', '{credit}' FROM generate_series(1, 4)")
    op.execute("INSERT INTO entries (account_id, kind, amount, reference) SELECT id, 'credit', id, 1 FROM accounts")
    op.execute("SELECT create_reference_table('currencies')")
    op.execute("SELECT create_distributed_table('accounts', 'id', shard_count => 4)")
    op.execute("SELECT create_distributed_table('entries', 'account_id', colocate_with => 'accounts')")


def downgrade() -> None:
    for table in ("entries", "accounts", "currencies"):
        op.drop_table(table)
    op.execute("DROP TYPE kind, positive")
