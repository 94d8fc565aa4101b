from django.db import migrations, models
from django_multitenant.mixins import TenantModelMixin
from django_multitenant.models import TenantManager


def tenant_model(name: str, fields: "list[tuple[str, models.Field[object, object]]]") -> migrations.CreateModel:
    key = ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID"))
    bases = (TenantModelMixin, models.Model)
    return migrations.CreateModel(name, [key, *fields], bases=bases, managers=[("objects", TenantManager())])


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Country",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=40, unique=True)),
            ],
        ),
        tenant_model(
            "Store",
            [
                ("name", models.CharField(max_length=40)),
                ("country", models.ForeignKey("shop.Country", on_delete=models.PROTECT)),
            ],
        ),
        tenant_model(
            "Product",
            [
                ("store", models.ForeignKey("shop.Store", on_delete=models.CASCADE)),
                ("name", models.CharField(max_length=40)),
                ("price", models.IntegerField()),
            ],
        ),
        tenant_model(
            "Purchase",
            [
                ("store", models.ForeignKey("shop.Store", on_delete=models.CASCADE)),
                ("quantity", models.PositiveIntegerField(default=1)),
            ],
        ),
    )
