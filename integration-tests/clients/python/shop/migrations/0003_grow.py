from django.contrib.postgres.fields import ArrayField
from django.db import migrations, models
from django.db.models.functions import Now
from django_multitenant.fields import TenantForeignKey


class Migration(migrations.Migration):
    dependencies = (("shop", "0002_distribute"),)
    operations = (
        migrations.RenameField("Product", "name", "title"),
        migrations.AlterField("Product", "title", models.CharField(max_length=80)),
        migrations.AlterField("Product", "price", models.DecimalField(max_digits=8, decimal_places=2)),
        migrations.AddField("Product", "tags", ArrayField(models.TextField(), default=list)),
        migrations.AddField("Product", "details", models.JSONField(default=dict)),
        migrations.AddConstraint(
            "Product", models.UniqueConstraint(fields=["store", "title"], name="one_title_in_a_store")
        ),
        migrations.AddConstraint(
            "Product", models.CheckConstraint(condition=models.Q(price__gte=0), name="no_negative_price")
        ),
        # Undoing this one names its constraint in SET CONSTRAINTS.
        migrations.AddField(
            "Purchase", "shipped_to", models.ForeignKey("shop.Country", null=True, on_delete=models.SET_NULL)
        ),
        migrations.AddField("Purchase", "made", models.DateTimeField(db_default=Now())),
        migrations.AddField("Purchase", "product", TenantForeignKey("shop.Product", on_delete=models.CASCADE)),
    )
