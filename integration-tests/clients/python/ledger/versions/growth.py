import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "growth"
down_revision = "tables"


def upgrade() -> None:
    op.execute("UPDATE accounts SET name = 'holder ' || id WHERE name IS NULL")
    op.alter_column("accounts", "name", type_=sa.Text, nullable=False, comment="As on the passport")
    op.alter_column("accounts", "name", new_column_name="holder")
    op.add_column("accounts", sa.Column("version", sa.Integer, nullable=False, server_default="1"))
    op.add_column("entries", sa.Column("details", JSONB))
    op.alter_column("entries", "amount", type_=sa.Numeric(12, 2), postgresql_using="amount / 100.0")
    op.create_unique_constraint(None, "entries", ["account_id", "reference"])
    op.create_foreign_key(None, "entries", "accounts", ["account_id"], ["id"], ondelete="CASCADE")
    with op.get_context().autocommit_block():
        op.execute("ALTER TYPE kind ADD VALUE IF NOT EXISTS 'fee'")
        op.create_index("entries_by_kind", "entries", ["kind"], postgresql_concurrently=True)


def downgrade() -> None:
    op.drop_index("entries_by_kind")
    op.drop_constraint("entries_account_id_fkey", "entries")
    op.drop_constraint("entries_account_id_reference_key", "entries")
    op.alter_column("entries", "amount", type_=sa.Integer, postgresql_using="amount * 100")
    op.drop_column("entries", "details")
    op.drop_column("accounts", "version")
    op.alter_column("accounts", "holder", new_column_name="name", type_=sa.String(20), nullable=True, comment=None)
