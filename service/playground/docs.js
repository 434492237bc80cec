// The API is wherever this page is, which behind a proxy only the browser knows.
const servers = [{ url: new URL(".", location.href).href.slice(0, -1) }];

fetch("openapi.json")
  .then((response) => response.json())
  // The default validator is a badge that sends the spec's address to another host.
  .then((spec) => SwaggerUIBundle({ spec: { ...spec, servers }, dom_id: "#reference", deepLinking: true, validatorUrl: null }));
