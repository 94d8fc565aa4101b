from django.apps.registry import Apps
from django.db import migrations
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django_multitenant.db.migrations import Distribute


def undistribute(_: Apps, editor: BaseDatabaseSchemaEditor) -> None:
    with editor.connection.cursor() as cursor:
        # One PostgreSQL has nothing to undo.
        cursor.execute("SELECT FROM pg_proc WHERE proname = 'undistribute_table'")
        if cursor.rowcount:
            cursor.execute("SELECT undistribute_table('shop_store', cascade_via_foreign_keys => true)")


def widen_key(table: str) -> migrations.RunSQL:
    replace = f"ALTER TABLE {table} DROP CONSTRAINT {table}_pkey CASCADE; ALTER TABLE {table} ADD PRIMARY KEY"
    return migrations.RunSQL(f"{replace} (store_id, id)", f"{replace} (id)")


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_tables"),)
    operations = (
        migrations.RunSQL("SET LOCAL citus.shard_count = 4", migrations.RunSQL.noop),
        widen_key("shop_product"),
        widen_key("shop_purchase"),
        # Undoing it needs cascade_via_foreign_keys, which Distribute does not pass.
        Distribute("Country", reference=True, reverse_ignore=True),
        Distribute("Store", reverse_ignore=True),
        Distribute("Product", reverse_ignore=True),
        Distribute("Purchase", reverse_ignore=True),
        migrations.RunPython(migrations.RunPython.noop, undistribute),
    )
