# The Multi-Cluster Services API. A cluster that has these from another project should keep those.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceexports.multicluster.x-k8s.io
spec:
  group: multicluster.x-k8s.io
  scope: Namespaced
  names:
    kind: ServiceExport
    plural: serviceexports
    singular: serviceexport
    shortNames: [svcex, svcexport]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Valid, type: string, jsonPath: '.status.conditions[?(@.type=="Valid")].status'}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Conflict, type: string, jsonPath: '.status.conditions[?(@.type=="Conflict")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Offers the Service of the same name and namespace to the other clusters.
          type: object
          properties:
            spec:
              type: object
              properties:
                exportedLabels:
                  description: Labels for the ServiceImport in every cluster.
                  type: object
                  additionalProperties: {type: string}
                exportedAnnotations:
                  description: Annotations for the ServiceImport in every cluster.
                  type: object
                  additionalProperties: {type: string}
            status:
              type: object
              properties:
                conditions:
                  description: Valid, Ready and Conflict.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceimports.multicluster.x-k8s.io
spec:
  group: multicluster.x-k8s.io
  scope: Namespaced
  names:
    kind: ServiceImport
    plural: serviceimports
    singular: serviceimport
    shortNames: [svcim, svcimport]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Type, type: string, jsonPath: .spec.type}
        - {name: IP, type: string, jsonPath: .spec.ips}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: All clusters' exports of one name. The controller writes all but its annotations.
          type: object
          properties:
            spec:
              type: object
              required: [type, ports]
              properties:
                type: {type: string, enum: [ClusterSetIP, Headless]}
                ips:
                  description: Its VIPs in this cluster, once it is annotated with sidelane.io/network.
                  type: array
                  maxItems: 2
                  items: {type: string}
                ipFamilies:
                  type: array
                  maxItems: 2
                  items: {type: string}
                ports:
                  type: array
                  x-kubernetes-list-type: atomic
                  items:
                    type: object
                    required: [port]
                    properties:
                      name: {type: string}
                      protocol: {type: string}
                      appProtocol: {type: string}
                      port: {type: integer, format: int32}
                sessionAffinity: {type: string}
                sessionAffinityConfig:
                  type: object
                  properties:
                    clientIP:
                      type: object
                      properties:
                        timeoutSeconds: {type: integer, format: int32}
                internalTrafficPolicy: {type: string}
                trafficDistribution: {type: string}
            status:
              type: object
              properties:
                clusters:
                  description: The clusters that export it and have not been dropped.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [cluster]
                  items:
                    type: object
                    required: [cluster]
                    properties:
                      cluster: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64}
