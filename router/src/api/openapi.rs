//! The OpenAPI description, generated from the wire types, and a page that browses it.

use axum::Router;
use utoipa::OpenApi;
use utoipa::openapi::path::{HttpMethod, OperationBuilder};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, ContentBuilder, Response, ResponseBuilder};
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::{adapters, anthropic, openai, responses, sagemaker, tgi, tokenize, triton};
use crate::Generator;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "tgi-trtllm",
        description = "Text generation. In every request, unknown fields are ignored and null \
            means absent. An option that the running backend cannot honour is refused by name."
    ),
    security((), ("api_key" = [])),
)]
struct ApiDoc;

/// The serving layer's routes, which have no types to describe them.
const PROBES: [(&str, &str); 4] = [
    ("/health", "Whether the server takes requests"),
    ("/ping", "The same as /health, for SageMaker"),
    ("/health/live", "Whether the backend is loading or running"),
    ("/metrics", "Prometheus metrics"),
];

fn add_serving(api: &mut openapi::OpenApi) {
    for (path, summary) in PROBES {
        let operation = OperationBuilder::new().tag("Operations");
        let operation = match path {
            "/metrics" => {
                let text = ResponseBuilder::new().description("The metrics");
                let text = text.content("text/plain", ContentBuilder::new().build());
                operation.response("200", text)
            }
            _ => operation
                .response("200", Response::new("Yes"))
                .response("503", Response::new("No")),
        };
        let operation = operation.summary(Some(summary));
        let paths = &mut api.paths;
        paths.add_path_operation(path, vec![HttpMethod::Get], operation);
    }
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let components = api.components.get_or_insert_default();
    components.add_security_scheme("api_key", bearer);
}

pub(super) fn routes(loads_adapters: bool) -> Router<Generator> {
    let mut api = ApiDoc::openapi()
        .merge_from(tgi::ApiDoc::openapi())
        .merge_from(tokenize::ApiDoc::openapi())
        .merge_from(openai::ApiDoc::openapi())
        .merge_from(responses::ApiDoc::openapi())
        .merge_from(anthropic::ApiDoc::openapi())
        .merge_from(triton::ApiDoc::openapi())
        .merge_from(sagemaker::ApiDoc::openapi());
    if loads_adapters {
        api.merge(adapters::ApiDoc::openapi());
    }
    add_serving(&mut api);
    // By default the page sends the description's address to a public validator.
    let config = Config::default().use_base_layout().validator_url("none");
    let page = SwaggerUi::new("/docs").config(config);
    page.url("/api-doc/openapi.json", api).into()
}
