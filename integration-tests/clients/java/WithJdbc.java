import java.io.IOException;
import java.io.StringReader;
import java.math.BigDecimal;
import java.net.URI;
import java.sql.BatchUpdateException;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Savepoint;
import java.sql.Statement;
import java.sql.Types;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.postgresql.PGConnection;
import org.postgresql.PGResultSetMetaData;
import org.postgresql.largeobject.LargeObject;
import org.postgresql.largeobject.LargeObjectManager;
import org.postgresql.util.PSQLException;

/** JDBC: batches, generated keys, portals, updatable results, large objects and metadata. */
public final class WithJdbc {
  private static final int TENANTS = 8;

  private WithJdbc() {}

  /** Works in the database that DATABASE_URL names. */
  public static void main(String[] arguments) throws SQLException, IOException {
    URI url = URI.create(System.getenv("DATABASE_URL"));
    String[] login = url.getUserInfo().split(":");
    String address = "jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath();
    try (Connection connection =
        DriverManager.getConnection(address + "?prepareThreshold=2", login[0], login[1])) {
      batches(connection);
      values(connection);
      binary(connection, address, login);
      transactions(connection);
      largeObjects(connection);
      metadata(connection.getMetaData());
    }
  }

  private static void batches(Connection connection) throws SQLException, IOException {
    String sql =
        "INSERT INTO orders (tenant_id, mood, moods, count, counts, parcel, parcels, total)"
            + " VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    try (PreparedStatement insert = connection.prepareStatement(sql, new String[] {"id"})) {
      for (int tenant = 1; tenant <= TENANTS; tenant++) {
        String parcel = "(box,glad," + tenant + ",{sad})";
        insert.setLong(1, tenant);
        insert.setObject(2, "sad", Types.OTHER);
        insert.setArray(3, connection.createArrayOf("mood", new String[] {"fine", null}));
        insert.setInt(4, tenant);
        insert.setObject(5, new int[] {tenant, 0});
        insert.setObject(6, parcel, Types.OTHER);
        insert.setArray(7, connection.createArrayOf("parcel", new String[] {parcel}));
        insert.setBigDecimal(8, BigDecimal.valueOf(tenant * 25L, 2));
        insert.addBatch();
      }
      System.out.println(Arrays.toString(insert.executeBatch()));
      show(insert.getGeneratedKeys());
    }
    String copy = "COPY orders (tenant_id, moods) FROM STDIN";
    StringReader rows = new StringReader("1\t{sad}\n2\t{}\n3\t\\N\n");
    System.out.println(connection.unwrap(PGConnection.class).getCopyAPI().copyIn(copy, rows));
  }

  /** From its second run on, a statement is prepared and its built-in types come in binary. */
  private static void values(Connection connection) throws SQLException {
    String sql = "SELECT * FROM orders WHERE tenant_id = ANY (?) ORDER BY id";
    try (PreparedStatement select = connection.prepareStatement(sql)) {
      for (long tenant = 1; tenant <= TENANTS; tenant += 2) {
        select.setObject(1, new long[] {tenant, tenant + 1});
        show(select.executeQuery());
      }
      for (int column = 1; column <= select.getMetaData().getColumnCount(); column++) {
        var about = select.getMetaData();
        System.out.printf(
            "%s %s %d %b%n",
            about.getTableName(column),
            about.getColumnTypeName(column),
            about.isNullable(column),
            about.isAutoIncrement(column));
      }
    }
  }

  /** A value in binary holds the ids of its parts' types, which differ between servers. */
  private static void binary(Connection plain, String address, String[] login) throws SQLException {
    String types;
    try (Statement statement = plain.createStatement();
        ResultSet ids =
            statement.executeQuery(
                "SELECT array_to_string('{mood,mood[],parcel,parcel[]}'::regtype[]::oid[], ',')")) {
      ids.next();
      types = ids.getString(1);
    }
    String options = "?prepareThreshold=-1&binaryTransferEnable=" + types;
    String columns = "SELECT 'sad'::mood, ?::mood[], ?::parcel, ARRAY[?::parcel]";
    try (Connection connection =
            DriverManager.getConnection(address + options, login[0], login[1]);
        PreparedStatement stored =
            connection.prepareStatement(
                "SELECT mood, moods, parcel, parcels FROM orders WHERE tenant_id = ? AND id <= 8");
        PreparedStatement made = connection.prepareStatement(columns)) {
      for (int tenant = 1; tenant <= TENANTS; tenant++) {
        String parcel = "(box,glad," + tenant + ",{sad})";
        made.setObject(1, "{fine,NULL}", Types.OTHER);
        made.setObject(2, parcel, Types.OTHER);
        made.setObject(3, parcel, Types.OTHER);
        stored.setLong(1, tenant);
        try (ResultSet found = stored.executeQuery();
            ResultSet expected = made.executeQuery()) {
          found.next();
          expected.next();
          for (int column = 1; column <= found.getMetaData().getColumnCount(); column++) {
            byte[] bytes = found.getBytes(column);
            if (found.getMetaData().unwrap(PGResultSetMetaData.class).getFormat(column) != 1
                || !Arrays.equals(bytes, expected.getBytes(column))) {
              throw new SQLException("column " + column + " is not the same value in binary");
            }
            System.out.println(bytes.length);
          }
        }
      }
    }
  }

  private static void transactions(Connection connection) throws SQLException {
    connection.setAutoCommit(false);
    connection.setTransactionIsolation(Connection.TRANSACTION_REPEATABLE_READ);
    try (Statement statement =
        connection.createStatement(ResultSet.TYPE_FORWARD_ONLY, ResultSet.CONCUR_UPDATABLE)) {
      statement.setFetchSize(3);
      ResultSet rows = statement.executeQuery("SELECT tenant_id, id, total FROM orders");
      while (rows.next()) {
        rows.updateBigDecimal("total", rows.getBigDecimal("total").add(BigDecimal.ONE));
        rows.updateRow();
      }
      Savepoint savepoint = connection.setSavepoint();
      statement.addBatch("DELETE FROM tenants WHERE id > 2");
      statement.addBatch("UPDATE orders SET mood = NULL WHERE tenant_id = 2");
      try {
        statement.executeBatch();
      } catch (BatchUpdateException failure) {
        var error = ((PSQLException) failure.getNextException()).getServerErrorMessage();
        System.out.println(List.of(error.getSchema(), error.getTable(), error.getColumn()));
        connection.rollback(savepoint);
      }
      connection.commit();
      show(statement.executeQuery("SELECT id, total FROM orders ORDER BY total DESC, id"));
      connection.commit();
    }
  }

  /** The driver reaches them by the protocol's fast-path function call. */
  private static void largeObjects(Connection connection) throws SQLException {
    LargeObjectManager objects = connection.unwrap(PGConnection.class).getLargeObjectAPI();
    long id = objects.createLO();
    try (LargeObject object = objects.open(id)) {
      object.write(new byte[] {1, 2, 3, 4});
      object.seek(1);
      System.out.println(Arrays.toString(object.read(8)));
    }
    connection.rollback();
  }

  private static void metadata(DatabaseMetaData metadata) throws SQLException {
    show(metadata.getSchemas());
    show(metadata.getTables(null, null, "%", new String[] {"TABLE", "INDEX", "SEQUENCE", "TYPE"}));
    show(metadata.getColumns(null, "public", "orders", "%"));
    show(metadata.getPrimaryKeys(null, null, "orders"));
    show(metadata.getImportedKeys(null, null, "orders"));
    show(metadata.getExportedKeys(null, null, "plans"));
    show(metadata.getUDTs(null, "public", "%", null));
  }

  private static void show(ResultSet rows) throws SQLException {
    try (rows) {
      while (rows.next()) {
        List<Object> values = new ArrayList<>();
        for (int column = 1; column <= rows.getMetaData().getColumnCount(); column++) {
          values.add(rows.getObject(column));
        }
        System.out.println(values);
      }
    }
  }
}
