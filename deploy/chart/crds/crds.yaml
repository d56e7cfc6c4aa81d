# Written by deploy/generate from deploy/crds.yaml.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: servicenetworks.sidelane.io
spec:
  group: sidelane.io
  scope: Cluster
  names:
    kind: ServiceNetwork
    listKind: ServiceNetworkList
    plural: servicenetworks
    singular: servicenetwork
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Attachments, type: string, jsonPath: .spec.attachments}
        - {name: VIP pools, type: string, jsonPath: .spec.vipPools}
        - {name: Announce, type: string, jsonPath: .spec.announce}
        - {name: Used, type: string, jsonPath: .status.poolUsage}
        - {name: Balancers, type: integer, jsonPath: .status.servingBalancers}
        - {name: Served, type: string, jsonPath: '.status.conditions[?(@.type=="Served")].status'}
        - {name: Valid, type: string, jsonPath: '.status.conditions[?(@.type=="Valid")].status'}
        - {name: VLAN, type: integer, jsonPath: .spec.vlan, priority: 1}
        - {name: Namespaces, type: string, jsonPath: .spec.namespaces, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A secondary network on which Services may have VIPs.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [attachments]
              properties:
                attachments:
                  description: The NetworkAttachmentDefinitions that are this one network, as namespace/name.
                  type: array
                  minItems: 1
                  x-kubernetes-list-type: set
                  items:
                    type: string
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?/[a-z0-9]([-.a-z0-9]*[a-z0-9])?$'
                vipPools:
                  description: The prefixes, or ranges as FIRST-LAST, that VIPs and external IPs come from.
                  type: array
                  items: {type: string, anyOf: [{format: cidr}, {pattern: '^[0-9a-fA-F.:]+ ?- ?[0-9a-fA-F.:]+$'}]}
                restrictedPools:
                  description: More pools, or parts of vipPools, that are not for every Service.
                  type: array
                  items:
                    type: object
                    required: [addresses]
                    properties:
                      addresses:
                        description: Prefixes or ranges.
                        type: array
                        minItems: 1
                        items: {type: string, anyOf: [{format: cidr}, {pattern: '^[0-9a-fA-F.:]+ ?- ?[0-9a-fA-F.:]+$'}]}
                      namespaces:
                        description: Only these may have its addresses. By default, all that may use the network.
                        type: array
                        items: {type: string}
                      onRequest:
                        description: Only a Service that names an address gets it.
                        type: boolean
                podSubnets:
                  description: >-
                    Endpoints' addresses outside these prefixes or ranges are not believed. By default,
                    the attachments' IPAM ranges, else the balancers' subnets.
                  type: array
                  items: {type: string, anyOf: [{format: cidr}, {pattern: '^[0-9a-fA-F.:]+ ?- ?[0-9a-fA-F.:]+$'}]}
                namespaces:
                  description: The namespaces that may use the network. Without this and namespaceSelector, the attachments' namespaces.
                  type: array
                  items:
                    type: string
                    pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'
                namespaceSelector:
                  description: The namespaces with these labels may use the network too.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                    matchExpressions:
                      type: array
                      items:
                        type: object
                        required: [key, operator]
                        properties:
                          key: {type: string}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, items: {type: string}}
                natPools:
                  description: Source addresses for full-nat, as prefixes or ranges. By default, a few from vipPools.
                  type: array
                  items: {type: string, anyOf: [{format: cidr}, {pattern: '^[0-9a-fA-F.:]+ ?- ?[0-9a-fA-F.:]+$'}]}
                backendNetworks:
                  description: The ServiceNetworks whose Services may have VIPs here, by the annotation sidelane.io/vip-network.
                  type: array
                  x-kubernetes-list-type: set
                  items:
                    type: string
                    pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$'
                gatewayAddresses:
                  description: Free addresses through which pods route replies and egress. They fail over between replicas.
                  type: array
                  maxItems: 256
                  x-kubernetes-list-type: set
                  items:
                    type: string
                    anyOf: [{format: ipv4}, {format: ipv6}]
                quota:
                  description: What each namespace may have on this network.
                  type: object
                  properties:
                    vips:
                      description: Addresses from the pools.
                      type: integer
                      format: int32
                      minimum: 0
                    connections:
                      description: Flows of all its Services together, on each replica.
                      type: integer
                      format: int64
                      minimum: 1
                routes:
                  description: Routes for the balancer, and for the replies of backends that answer directly.
                  type: array
                  maxItems: 1024
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [to]
                  items:
                    type: object
                    required: [to]
                    properties:
                      to: {type: string, format: cidr, maxLength: 49}
                      via:
                        description: The gateway. Without one, the prefix is on the link.
                        type: string
                        maxLength: 45
                        anyOf: [{format: ipv4}, {format: ipv6}]
                    x-kubernetes-validations:
                      - rule: "!has(self.via) || self.via.contains(':') == self.to.contains(':')"
                        message: give a gateway of the prefix's address family
                announce:
                  description: How traffic for the VIPs is attracted. arp includes NDP.
                  type: string
                  enum: [arp, bgp, none]
                  default: arp
                bgp:
                  description: The routers to which every balancer announces the VIPs, with `announce` set to bgp.
                  type: object
                  required: [localASN, peers]
                  properties:
                    localASN: {type: integer, format: int64, minimum: 1, maximum: 4294967295}
                    holdTimeSeconds:
                      description: 9 by default.
                      type: integer
                      minimum: 3
                      maximum: 65535
                    bfdIntervalMilliseconds:
                      description: 100 by default.
                      type: integer
                      minimum: 20
                      maximum: 10000
                    gracefulRestart:
                      description: Whether routes outlast a restart of BIRD or of a router. By default a router's do, and ours do on sessions without BFD.
                      type: boolean
                    restartTimeSeconds:
                      description: How long routes outlast BIRD. The hold time by default.
                      type: integer
                      minimum: 1
                      maximum: 3600
                    communities:
                      description: For every route. Standard ones like 64512:100, large ones like 64512:1:2, or names like no-export.
                      type: array
                      maxItems: 100
                      items:
                        type: string
                        pattern: ^([0-9]{1,5}:[0-9]{1,5}|[0-9]{1,10}(:[0-9]{1,10}){2}|no-export|no-advertise|no-export-subconfed|local-as|no-peer|graceful-shutdown|blackhole)$
                    med:
                      description: The multi-exit discriminator of every route. Routers prefer the lowest.
                      type: integer
                      format: int64
                      minimum: 0
                      maximum: 4294967295
                    prepend:
                      description: How many more times peers in another AS see localASN in the path.
                      type: integer
                      minimum: 0
                      maximum: 16
                    learnRoutes:
                      description: Whether balancers use the peers' routes beside `routes`.
                      type: boolean
                    peers:
                      type: array
                      items:
                        type: object
                        required: [address, asn]
                        properties:
                          address:
                            type: string
                            anyOf: [{format: ipv4}, {format: ipv6}]
                          asn: {type: integer, format: int64, minimum: 1, maximum: 4294967295}
                          bfd: {type: boolean}
                          passwordSecret:
                            description: A Secret in the balancers' namespace, whose entry `password` is the session's TCP MD5 password. The balancers must mount it; see the chart's bgpSecrets.
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                vlan:
                  description: The tag as the balancer sees it. Leave it out if the VF strips it.
                  type: integer
                  minimum: 1
                  maximum: 4094
                mtu:
                  description: 1500 by default.
                  type: integer
                  minimum: 576
                  maximum: 9216
            status:
              type: object
              properties:
                conditions:
                  description: Valid and Served.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
                servingBalancers: {type: integer}
                balancers:
                  description: Up to 32 of the balancers that report on it, those with errors first.
                  type: array
                  items:
                    type: object
                    properties:
                      name: {type: string}
                      serving: {type: boolean}
                      errors: {type: array, items: {type: string}}
                pools:
                  type: array
                  items:
                    type: object
                    properties:
                      addresses: {type: string}
                      size: {type: integer, format: int64}
                      used: {type: integer, format: int64}
                poolUsage: {type: string}
                restingAddresses:
                  description: Freed VIPs, which are given again in this order once no other is left.
                  type: array
                  items: {type: string}
                podSubnets:
                  description: Where endpoints are believed.
                  type: array
                  items: {type: string}
                podSubnetsFrom: {type: string, enum: [Spec, IPAM, Balancers]}
                gateways: {type: array, items: {type: string}}
                balancerAddresses: {type: array, items: {type: string}}
                natAddresses:
                  description: The sources for full-nat that are taken from vipPools.
                  type: array
                  items: {type: string}
                uninstalled: {type: boolean}
