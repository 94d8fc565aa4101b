//! The home group's side of `CREATE TABLE AS` and of materialised views whose rows come from a distributed query.

use super::calls::{ask_home, complete_rows, keyed, unexpected};
use super::relations;
use crate::executor::{Call, Executor};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_planner::Statement;
use pg_query::NodeEnum;
use pg_query::protobuf::{RangeVar, Token};

/// A relation that is taking rows.
pub struct Filling {
    relation: String,
    name: String,
    /// The table to insert them into.
    pub target: String,
}

/// What a `REFRESH` has to run.
pub struct Source {
    pub view: String,
    pub query: String,
    /// The view's owner, unless that is the caller.
    pub role: Option<String>,
}

impl Filling {
    /// For what the client's statement has just made, if it has.
    pub async fn of_created(executor: &mut Executor) -> SqlResult<Option<Filling>> {
        let ask = Call::internal("SELECT pg_catalog.current_setting('howdah.created')");
        match ask_home(executor, ask).await?.filter(|relation| !relation.is_empty()) {
            Some(relation) => Filling::open(executor, relation).await.map(Some),
            None => Ok(None),
        }
    }

    /// `relation` is an object id.
    pub async fn open(executor: &mut Executor, relation: String) -> SqlResult<Filling> {
        let open = keyed(executor, "SELECT * FROM howdah.open_filling($1, $2)").bind(&relation);
        let [target, name] = complete_rows(executor.call(GroupId::HOME, open).await?)
            .next()
            .ok_or_else(|| unexpected("the relation to fill is gone"))?;
        Ok(Filling { relation, name, target })
    }

    pub async fn close(self, executor: &mut Executor, is_concurrent: bool) -> SqlResult<()> {
        let close = keyed(executor, "SELECT howdah.close_filling($1, $2, $3, $4)").bind(self.relation).bind(self.name);
        executor.call(GroupId::HOME, close.bind(is_concurrent)).await.map(drop)
    }
}

impl Source {
    /// None if the home group can refresh the view alone.
    pub async fn of(executor: &mut Executor, view: &RangeVar) -> SqlResult<Option<Source>> {
        let ask = Call::internal("SELECT * FROM howdah.refresh_source(pg_catalog.to_regclass($1))");
        let reply = executor.call(GroupId::HOME, ask.bind(relations::names([view]).concat())).await?;
        Ok(reply.rows.into_iter().next().and_then(|row| {
            let [view, query, role] = row.try_into().ok()?;
            Some(Source { view: view?, query: query?, role })
        }))
    }
}

/// The statement that makes the same relation from `query`, but with no rows. `types` names those of its parameters.
pub fn without_rows(statement: &Statement, inner: &Statement, query: &str, types: &[String]) -> SqlResult<Statement> {
    let head = match &statement.node {
        NodeEnum::SelectStmt(select) => {
            let leftmost = std::iter::successors(Some(select), |select| select.larg.as_ref()).last();
            let table = leftmost.and_then(|select| select.into_clause.as_ref()?.rel.as_ref());
            let persistence = match table.map(|table| table.relpersistence.as_str()) {
                Some("t") => "TEMPORARY",
                Some("u") => "UNLOGGED",
                _ => "",
            };
            format!("CREATE {persistence} TABLE {} AS ", relations::names(table).concat())
        }
        _ => statement.text[..inner.offset].to_owned(),
    };
    let mut query = query.to_owned();
    let tokens = pg_query::scan_tokens(&query).map_err(unexpected)?;
    for token in tokens.iter().rev().filter(|token| token.token() == Token::Param) {
        let span = token.start as usize..token.end as usize;
        let number = query[span.start + 1..span.end].parse::<usize>().ok();
        let name = number.and_then(|number| types.get(number.checked_sub(1)?));
        // A plain cast would give its column the name of the type.
        let stand_in = name.map(|name| format!("(SELECT NULL::{name} AS \"?column?\")"));
        query.replace_range(span, &stand_in.ok_or_else(|| unexpected("a parameter has no type"))?);
    }
    let parsed = howdah_planner::parse(&format!("{head}{query}\nWITH NO DATA"));
    parsed.ok().and_then(|mut all| all.pop()).ok_or_else(|| unexpected("the statement cannot be restated"))
}
