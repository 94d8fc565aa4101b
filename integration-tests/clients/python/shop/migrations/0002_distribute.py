from django.db import migrations
from django_multitenant.db.migrations import Distribute


def widen_key(table: str) -> migrations.RunSQL:
    replace = f"ALTER TABLE {table} DROP CONSTRAINT {table}_pkey CASCADE; ALTER TABLE {table} ADD PRIMARY KEY"
    return migrations.RunSQL(f"{replace} (store_id, id)", f"{replace} (id)")


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_tables"),)
    operations = (
        migrations.RunSQL("SET LOCAL citus.shard_count = 4", migrations.RunSQL.noop),
        widen_key("shop_product"),
        widen_key("shop_purchase"),
        # Undoing it would need cascade_via_foreign_keys, which Distribute does not pass.
        Distribute("Country", reference=True, reverse_ignore=True),
        Distribute("Store", reverse_ignore=True),
        Distribute("Product", reverse_ignore=True),
        Distribute("Purchase", reverse_ignore=True),
    )
