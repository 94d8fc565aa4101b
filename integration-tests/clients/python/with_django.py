"""Django with django-multitenant, in a test database of its own making."""

import os
import sys
import tempfile
from pathlib import Path

import django
from django.core.management import call_command
from django.db import connection
from django.test.utils import setup_databases, teardown_databases

os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
django.setup()

from shop.models import Product
from shop.work import STEPS


def introspect() -> None:
    tables = [name for name in connection.introspection.table_names(include_views=True) if name.startswith("shop_")]
    print(connection.introspection.table_names(include_views=True))
    call_command("inspectdb", *tables, stdout=sys.stdout)
    with connection.cursor() as cursor:
        for table in tables:
            print(sorted(connection.introspection.get_constraints(cursor, table).items()))
            print(connection.introspection.get_sequences(cursor, table))


def assert_undistributed() -> None:
    """A function's body can read only such tables."""
    with connection.cursor() as cursor:
        cursor.execute("DO $$ BEGIN PERFORM FROM shop_store, shop_product, shop_purchase; END $$")


def reload_fixture() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fixture = str(Path(folder, "shop.json"))
        call_command("dumpdata", "shop", output=fixture, verbosity=0)
        call_command("flush", interactive=False)
        print(Product.objects.count())
        call_command("loaddata", fixture)
    print(list(Product.objects.order_by("id").values_list("id", "price", "tags")))


databases = setup_databases(verbosity=0, interactive=False, serialized_aliases=set())
call_command("makemigrations", check=True, dry_run=True)
for step in (introspect, *STEPS, reload_fixture):
    print("#", step.__name__)
    step()
for target in ("0002", "0001", "zero"):
    call_command("migrate", "shop", target)
    introspect()
    if target == "0001":
        assert_undistributed()
teardown_databases(databases, verbosity=0)
